"""Launches `decode.cu`, which `reference.decode` specifies."""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.deltanet.reference import (
    HEAD_SIZE,
    DeltaNet,
    Requests,
    Ring,
)
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines, load

LARGEST_CLUSTER = 8  # the blocks of a key head form one
LONGEST_RING = 32
MOST_REQUESTS = 4096  # that have tickets
SHARES = (1, 2, 4)
_MOST_PREFETCHED_BYTES = 10 << 20  # more would not arrive while the kernel runs


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    hidden: int  # 0 if the caller applies `in_proj_ba`
    tokens: int  # the most of one request
    ring: int = 0  # its length, or 0 without ReplaySSM
    window: int = 0


class Grid(NamedTuple):
    shares: int  # the blocks that divide a head. One SM would take a microsecond to store a state.
    crowded: bool = False  # whether there are more blocks than run at once


class _RingTensors(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 5), ("strides", ctypes.c_int * 4))


@functools.cache
def program(sizes: Sizes, grid: Grid, dtype: torch.dtype, card: Card) -> Program:
    macros = defines(**sizes._asdict(), **grid._asdict(), bf16=dtype == torch.bfloat16)
    rows = 4 if grid.shares == 1 else 2  # of the state, for each thread
    macros += defines(rows=rows, most_requests=MOST_REQUESTS)
    source, threads = (
        "families/sensenova/kernels/deltanet/decode.cu",
        8 * HEAD_SIZE // rows // grid.shares,
    )
    return Program(source, "deltanet_decode", card, macros, threads, 8 * sizes.window * HEAD_SIZE)


def possible_grids(sizes: Sizes, card: Card) -> list[Grid]:
    most = LARGEST_CLUSTER * sizes.key_heads // sizes.value_heads if card.has("clusters") else 1
    return [Grid(1, crowded=True), *(Grid(n) for n in SHARES if n <= max(most, 1))]


def choose_grid(sizes: Sizes, requests: int, card: Card) -> Grid:
    heads = requests * sizes.value_heads
    fitting = (grid for grid in possible_grids(sizes, card) if grid.shares * heads <= card.sms)
    shares = max((grid.shares for grid in fitting), default=1)
    return Grid(shares, crowded=heads > 2 * card.sms)


def compile_kernels(sizes: Sizes, like: Tensor) -> None:
    """For any batch, in the dtype and on the device of `like`."""
    card = card_of(like.device)
    load(program(sizes, grid, like.dtype, card) for grid in possible_grids(sizes, card))


def _ring_tensors(ring: Ring | None) -> _RingTensors:
    if ring is None:
        return _RingTensors()
    addresses = tuple(t if t is None else t.data_ptr() for t in ring[:5])
    return _RingTensors(addresses, tuple(tensor.stride(0) for tensor in ring[:4]))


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
    (count, tokens), card, ring = requests.slots.shape, card_of(x.device), requests.ring
    ring_sizes = (ring.gates.shape[2], ring.window) if ring else ()
    sizes = Sizes(*layer.heads, 0 if layer.ba is None else x.shape[1], tokens, *ring_sizes)
    grid = choose_grid(sizes, count, card)
    next_bytes = 0 if next_weights is None or grid.crowded else next_weights.nbytes
    output = qkvz.new_empty(len(qkvz), sizes.value_heads * HEAD_SIZE)
    program(sizes, grid, x.dtype, card).launch(
        count * sizes.value_heads * grid.shares,
        x, qkvz, output, layer.ba, layer.conv, layer.a_log, layer.dt_bias, layer.norm, layer.eps,
        layer.conv_states, *layer.conv_states.stride(), layer.states, layer.states.stride(0),
        requests.slots, requests.slots.stride(0), requests.starts, requests.accepted,
        int(x_is_ready), next_weights, next_bytes * (next_bytes <= _MOST_PREFETCHED_BYTES),
        _ring_tensors(ring),
    )  # fmt: skip
    return output
