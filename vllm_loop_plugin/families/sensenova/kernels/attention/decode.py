"""Launches `attend.cu` and `merge.cu`, which `reference.decode` specifies."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.attention.reference import (
    HEAD_SIZE,
    GatedAttention,
    Requests,
)
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines, load

MOST_REQUESTS = 32  # one for each lane of a warp
MOST_TOKENS = 8  # of one request
MOST_QUERIES = 64  # of one request for one KV head
_FOLDER = "families/sensenova/kernels/attention"


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    tokens: int  # the most of one request
    rotated: int  # values of a head; a power of two from 16 on
    heights: int  # these two are `GatedAttention.sections`
    widths: int

    @property
    def queries(self) -> int:
        return self.tokens * self.heads // self.kv_heads


@functools.cache
def programs(sizes: Sizes, dtype: torch.dtype, card: Card) -> tuple[Program, Program]:
    macros = defines(**sizes._asdict(), bf16=dtype == torch.bfloat16)
    keys = (3 * 32 + sizes.tokens) * (4 * HEAD_SIZE + 16)  # these are the parts of `Shared`
    shared = keys + sizes.queries * (2 * HEAD_SIZE + 16) + sizes.tokens * sizes.rotated * 2
    return (
        Program(f"{_FOLDER}/attend.cu", "attention_decode", card, macros, 128, shared),
        Program(f"{_FOLDER}/merge.cu", "attention_merge", card, macros, HEAD_SIZE),
    )


def compile_kernels(sizes: Sizes, like: Tensor) -> None:
    """For any batch, in the dtype and on the device of `like`."""
    load(programs(sizes, like.dtype, card_of(like.device)))


def most_splits(kv_heads: int, requests: int, card: Card) -> int:
    """Two blocks for each SM."""
    return max(2 * card.sms // kv_heads, requests)


def decode(qkv: Tensor, layer: GatedAttention, requests: Requests, tokens: int) -> Tensor:
    """No request has more than `tokens` tokens. The cache's pages are a multiple of 8 keys."""
    (_, kv_heads, page_size, _), count = layer.cache.shape, len(requests.lengths)
    heads, card = qkv.shape[1] // (2 * HEAD_SIZE) - kv_heads, card_of(qkv.device)
    sizes = Sizes(heads, kv_heads, tokens, layer.angles.shape[1], *layer.sections)
    attend, merge = programs(sizes, qkv.dtype, card)
    splits, batch = most_splits(kv_heads, count, card), (requests.starts, requests.lengths, count)
    partials = qkv.new_empty(splits, kv_heads, sizes.queries, HEAD_SIZE + 4, dtype=torch.float32)
    attend.launch(
        splits * kv_heads,
        partials, qkv, layer.q_norm, layer.k_norm, layer.eps,
        layer.angles, requests.positions, requests.positions.stride(0),
        layer.cache, page_size, *(stride // 8 for stride in layer.cache.stride()[:3]),
        *batch, requests.pages, requests.pages.stride(0), requests.slots,
    )  # fmt: skip
    output = qkv.new_empty(len(qkv), heads * HEAD_SIZE)
    merge.launch(count * tokens * heads, output, partials, qkv, *batch, splits)
    return output
