"""What the launchers of all kernels on `attend.cuh` share."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.attention.reference import Batch
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Defines, Program, defines

MOST_REQUESTS = 32  # one for each lane of a warp
MOST_TOKENS = 8  # of one request
MOST_QUERIES = 64  # of one request for one KV head
THREADS = 128
_TILE = 32


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    size: int  # a multiple of 32, up to 256
    tokens: int  # the most of one request

    @property
    def queries(self) -> int:
        return self.tokens * self.heads // self.kv_heads

    @property
    def fits(self) -> bool:
        return self.tokens <= MOST_TOKENS and self.queries <= MOST_QUERIES

    @property
    def stages(self) -> int:
        """Enough to keep memory busy: 24 KiB or more are in flight."""
        return 1 + max(2, 256 // self.size)

    def shared_bytes(self, further_keys: int = 0) -> int:
        keys = (self.stages * _TILE + further_keys) * (4 * self.size + 16)
        return keys + self.queries * (2 * self.size + 16)

    def defines(self, dtype: torch.dtype) -> Defines:
        return defines(**self._asdict(), stages=self.stages, bf16=dtype == torch.bfloat16)

    def new_partials(self, splits: int, like: Tensor) -> Tensor:
        shape = splits, self.kv_heads, self.queries, self.size + 4
        return like.new_empty(shape, dtype=torch.float32)


class _Cache(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("page_size_and_strides", ctypes.c_int * 4))


def cache_struct(cache: Tensor) -> ctypes.Structure:
    """The cache's pages are a multiple of 8 keys."""
    return _Cache(cache.data_ptr(), (cache.shape[2], *(n // 8 for n in cache.stride()[:3])))


def merge_program(heads: Heads, dtype: torch.dtype, card: Card, *, gated: bool) -> Program:
    macros = heads.defines(dtype) + defines(gated=gated)
    return Program("kernels/attention/merge.cu", "attention_merge", card, macros, heads.size)


def merge(program: Program, heads: Heads, partials: Tensor, qkv: Tensor, batch: Batch) -> Tensor:
    """Only a gated program reads `qkv`, which has a row for each token."""
    output, count = qkv.new_empty(len(qkv), heads.heads * heads.size), len(batch.lengths)
    blocks = count * heads.tokens * heads.heads
    program.launch(blocks, output, partials, qkv, batch.starts, batch.lengths, count, len(partials))
    return output
