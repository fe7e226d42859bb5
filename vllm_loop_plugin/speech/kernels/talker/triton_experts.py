"""Routed and shared experts for a few rows, each of which reads its own experts' weights.

The shared expert counts as further experts of the routed width, in the places after TOP_K.
"""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs


@triton.jit
def _flip_negatives(bits):
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _score(key):
    return _flip_negatives(key).to(tl.float32, bitcast=True)


@triton.jit
def _choose(logits, place, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """The expert in `place`, and its share of the softmax over the first TOP_K."""
    experts = tl.arange(0, EXPERTS)
    scores = tl.load(logits + experts)
    # Integers in the scores' order, with the expert in their lowest bits.
    bits = scores.to(tl.int32, bitcast=True)
    keys = _flip_negatives(bits) & -EXPERTS | experts
    best = tl.max(keys)
    key, own, total = best, best, 1.0
    for rank in tl.static_range(1, TOP_K):
        key = tl.max(tl.where(keys < key, keys, -(1 << 31)))
        own = tl.where(rank == place, key, own)
        total += tl.exp(_score(key) - _score(best))
    return own & (EXPERTS - 1), tl.exp(_score(own) - _score(best)) / total


@triton.jit
def expand(
    gated,
    chosen,
    x,
    norm,
    logits,
    routed,
    shared,
    shared_gate,
    eps,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """SwiGLU of the normed row for one place, times that expert's share."""
    outputs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place, row, columns = tl.program_id(1), tl.program_id(2), tl.arange(0, HIDDEN)
    scales = tl.load(norm + columns).to(tl.float32)
    gate_row = tl.load(shared_gate + columns).to(tl.float32)
    await_inputs(PDL)
    values = tl.load(x + row * HIDDEN + columns).to(tl.float32)
    if place < TOP_K:
        expert, share = _choose(logits + row * EXPERTS, place, EXPERTS, TOP_K)
        gates = routed + expert.to(tl.int64) * (2 * INNER * HIDDEN)
        ups = gates + INNER * HIDDEN
    else:
        expert, share = place - TOP_K, 0.0
        gates = shared + expert.to(tl.int64) * (INNER * HIDDEN)
        ups = gates + (PLACES - TOP_K) * INNER * HIDDEN
    tile = outputs[:, None] * HIDDEN + columns
    gate_tile = tl.load(gates + tile)
    up_tile = tl.load(ups + tile)
    normed = values * scales * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps)
    if place >= TOP_K:
        share = tl.sigmoid(tl.sum(normed * gate_row))
    gate = tl.sum(gate_tile.to(tl.float32) * normed, 1)
    up = tl.sum(up_tile.to(tl.float32) * normed, 1)
    tl.store(gated + (row * PLACES + place) * INNER + outputs, gate * tl.sigmoid(gate) * up * share)
    if tl.program_id(0) == 0:
        tl.store(chosen + row * PLACES + place, expert)


@triton.jit
def contract(
    out,
    gated,
    chosen,
    x,
    routed,
    shared,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_PLACES: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
    PDL: tl.constexpr,
):
    """The row plus all places' down projections."""
    outputs, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    places, inner = tl.arange(0, BLOCK_PLACES)[None, :, None], tl.arange(0, BLOCK_INNER)
    rows, inner = outputs[:, None, None], inner[None, None, :]
    is_routed = places < TOP_K
    shared_rows = shared + rows * (PLACES - TOP_K) * INNER + inner
    await_inputs(PDL)
    experts = tl.load(chosen + row * PLACES + places, is_routed, 0).to(tl.int64)
    residual = tl.load(x + row * HIDDEN + outputs).to(tl.float32)
    routed_rows = routed + (experts * HIDDEN + rows) * INNER + inner
    shared_rows += (places - TOP_K) * INNER
    exists = places < PLACES
    total = tl.zeros((BLOCK, BLOCK_PLACES, BLOCK_INNER), tl.float32)
    for first in tl.static_range(0, INNER, BLOCK_INNER):
        values = tl.load(gated + (row * PLACES + places) * INNER + first + inner, exists, 0.0)
        weights = tl.load(routed_rows + first, is_routed, 0.0).to(tl.float32)
        weights += tl.load(shared_rows + first, exists & ~is_routed, 0.0).to(tl.float32)
        total += weights * values.to(tl.float32)
    tl.store(out + row * HIDDEN + outputs, residual + tl.sum(tl.sum(total, 2), 1))
