"""Launches `decode.cu`, which `reference.decode` specifies."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.deltanet.reference import (
    HEAD_SIZE,
    DeltaNet,
    Requests,
)
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines, load

LARGEST_CLUSTER = 8  # the blocks of a key head form one
SHARES = (1, 2, 4)
_MOST_PREFETCHED_BYTES = 10 << 20  # more would not arrive while the kernel runs


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    hidden: int  # 0 if the caller applies `in_proj_ba`
    tokens: int  # the most of one request


@functools.cache
def program(sizes: Sizes, shares: int, dtype: torch.dtype, card: Card) -> Program:
    macros = defines(**sizes._asdict(), shares=shares, bf16=dtype == torch.bfloat16)
    source = "families/sensenova/kernels/deltanet/decode.cu"
    return Program(source, "deltanet_decode", card, macros, threads=4 * HEAD_SIZE // shares)


def possible_shares(sizes: Sizes) -> list[int]:
    return [n for n in SHARES if n * sizes.value_heads <= LARGEST_CLUSTER * sizes.key_heads]


def compile_kernels(sizes: Sizes, like: Tensor) -> None:
    """For any batch, in the dtype and on the device of `like`."""
    load(program(sizes, n, like.dtype, card_of(like.device)) for n in possible_shares(sizes))


def choose_shares(sizes: Sizes, requests: int, card: Card) -> int:
    """How many blocks divide a head. One SM alone would take a microsecond to store each state."""
    fitting = (n for n in possible_shares(sizes) if n * requests * sizes.value_heads <= card.sms)
    return max(fitting, default=1)


def decode(
    x: Tensor,
    qkvz: Tensor,
    layer: DeltaNet,
    requests: Requests,
    *,
    x_is_ready: bool = False,
    next_weights: Tensor | None = None,
) -> Tensor:
    """`x_is_ready`: the previous kernel lets no other start before it has waited for `x` itself.

    `next_weights` are those of the next kernel, contiguous, to be prefetched to L2.
    """
    next_bytes = 0 if next_weights is None else next_weights.nbytes
    (count, tokens), card = requests.slots.shape, card_of(x.device)
    sizes = Sizes(*layer.heads, 0 if layer.ba is None else x.shape[1], tokens)
    shares = choose_shares(sizes, count, card)
    output = qkvz.new_empty(len(qkvz), sizes.value_heads * HEAD_SIZE)
    program(sizes, shares, x.dtype, card).launch(
        count * sizes.value_heads * shares,
        x, qkvz, output, layer.ba, layer.conv, layer.a_log, layer.dt_bias, layer.norm, layer.eps,
        layer.conv_states, *layer.conv_states.stride(), layer.states, layer.states.stride(0),
        requests.slots, requests.slots.stride(0), requests.starts, requests.accepted,
        int(x_is_ready), next_weights, next_bytes * (next_bytes <= _MOST_PREFETCHED_BYTES),
    )  # fmt: skip
    return output
