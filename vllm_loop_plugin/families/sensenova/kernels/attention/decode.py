"""Launches `attend.cu` and the merge of its splits, which `reference.decode` specifies."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.attention.reference import (
    HEAD_SIZE,
    GatedAttention,
    Requests,
)
from vllm_loop_plugin.kernels.attention import splits
from vllm_loop_plugin.kernels.attention.splits import Heads
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines, load

_SOURCE = "families/sensenova/kernels/attention/attend.cu"


class Sizes(NamedTuple):
    heads: Heads
    rotated: int  # values of a head; a power of two from 16 on
    heights: int  # these two are `GatedAttention.sections`
    widths: int


@functools.cache
def programs(sizes: Sizes, dtype: torch.dtype, card: Card) -> tuple[Program, Program]:
    heads, rotated, heights, widths = sizes
    macros = heads.defines(dtype) + defines(rotated=rotated, heights=heights, widths=widths)
    shared = heads.shared_bytes(further_keys=heads.tokens) + heads.tokens * rotated * 2
    attend = Program(_SOURCE, "attention_decode", card, macros, splits.THREADS, shared)
    return attend, splits.merge_program(heads, dtype, card, gated=True)


def compile_kernels(sizes: Sizes, like: Tensor) -> None:
    """For any batch, in the dtype and on the device of `like`."""
    load(programs(sizes, like.dtype, card_of(like.device)))


def most_splits(kv_heads: int, requests: int, card: Card) -> int:
    """Two blocks for each SM."""
    return max(2 * card.sms // kv_heads, requests)


def decode(qkv: Tensor, layer: GatedAttention, requests: Requests, tokens: int) -> Tensor:
    """No request has more than `tokens` tokens."""
    batch, kv_heads, card = requests.batch, layer.cache.shape[1], card_of(qkv.device)
    heads = Heads(qkv.shape[1] // (2 * HEAD_SIZE) - kv_heads, kv_heads, HEAD_SIZE, tokens)
    attend, merge = programs(Sizes(heads, layer.angles.shape[1], *layer.sections), qkv.dtype, card)
    count = len(batch.lengths)
    partials = heads.new_partials(most_splits(kv_heads, count, card), qkv)
    attend.launch(
        len(partials) * kv_heads,
        partials, qkv, layer.q_norm, layer.k_norm, layer.eps,
        layer.angles, requests.positions, requests.positions.stride(0),
        splits.cache_struct(layer.cache), batch.starts, batch.lengths, count,
        batch.pages, batch.pages.stride(0), requests.slots,
    )  # fmt: skip
    return splits.merge(merge, heads, partials, qkv, batch)
