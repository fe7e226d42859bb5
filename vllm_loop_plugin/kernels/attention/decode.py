"""Launches `decode.cu` and `merge.cu`, which `reference.attend` specifies."""

import functools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.attention import splits
from vllm_loop_plugin.kernels.attention.reference import Batch
from vllm_loop_plugin.kernels.attention.splits import Heads
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, load

HEAD_SIZES = (64, 96, 128)


@functools.cache
def programs(heads: Heads, dtype: torch.dtype, card: Card) -> tuple[Program, Program]:
    sizes = heads.defines(dtype), splits.THREADS, heads.shared_bytes()
    attention = Program("kernels/attention/decode.cu", "attention_decode", card, *sizes)
    return attention, splits.merge_program(heads, dtype, card, gated=False)


def compile_kernels(heads: Heads, like: Tensor) -> None:
    """For any batch, in the dtype and on the device of `like`."""
    load(programs(heads, like.dtype, card_of(like.device)))


def most_splits(kv_heads: int, requests: int, card: Card) -> int:
    """A long request gets two blocks for each SM, however many short ones run beside it."""
    return max(2 * card.sms // kv_heads, 1) + requests - 1


def attend(q: Tensor, cache: Tensor, batch: Batch, tokens: int) -> Tensor:
    """`q` is contiguous, and no request has more than `tokens` tokens."""
    (_, kv_heads, _, width), count, card = cache.shape, len(batch.lengths), card_of(q.device)
    heads = Heads(2 * q.shape[1] // width, kv_heads, width // 2, tokens)
    attention, merge = programs(heads, q.dtype, card)
    partials = heads.new_partials(most_splits(kv_heads, count, card), q)
    attention.launch(
        len(partials) * kv_heads,
        partials, q, splits.cache_struct(cache),
        batch.starts, batch.lengths, count, batch.pages, batch.pages.stride(0),
    )  # fmt: skip
    return splits.merge(merge, heads, partials, q, batch)
