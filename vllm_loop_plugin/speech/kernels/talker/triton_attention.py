"""The predictor's attention over at most 16 positions, and the backbone's RoPE."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs, start_next


@triton.jit
def _with_partners(values, WIDTH: tl.constexpr):
    """A head's values, and for each the one half a head away, with which RoPE rotates it."""
    columns = tl.arange(0, WIDTH)
    own, partners = tl.load(values + columns), tl.load(values + (columns ^ (WIDTH // 2)))
    return own.to(tl.float32), partners.to(tl.float32)


@triton.jit
def _cos_and_sin(angles, WIDTH: tl.constexpr):
    """The sine carries the sign of each value's partner."""
    columns = tl.arange(0, WIDTH)
    cos = tl.load(angles + columns % (WIDTH // 2)).to(tl.float32)
    sin = tl.load(angles + WIDTH // 2 + columns % (WIDTH // 2)).to(tl.float32)
    return cos, tl.where(columns < WIDTH // 2, -sin, sin)


@triton.jit
def _normed_and_rotated(head, weight, partner_weight, cos, sin, eps, WIDTH: tl.constexpr):
    x, partner = _with_partners(head, WIDTH)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    return scale * (x * weight * cos + partner * partner_weight * sin)


@triton.jit(do_not_specialize=["start"])
def attend(
    out,
    qkv,
    cache,
    angles,
    q_norm,
    k_norm,
    eps,
    start,
    NEW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    POSITIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    PDL: tl.constexpr,
):
    """One program for each request and query head."""
    start_next(PDL)
    request, requests, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    columns, positions = tl.arange(0, WIDTH), tl.arange(0, BLOCK_POSITIONS)[:, None]
    key_cache = cache + (request * KV_HEADS + kv_head) * POSITIONS * WIDTH
    value_cache = key_cache + requests * KV_HEADS * POSITIONS * WIDTH
    q_weight, q_partners = _with_partners(q_norm, WIDTH)
    k_weight, k_partners = _with_partners(k_norm, WIDTH)
    cos, sin = _cos_and_sin(angles + start * WIDTH, WIDTH)
    await_inputs(PDL)
    keys = tl.load(key_cache + positions * WIDTH + columns, positions < start, 0.0)
    values = tl.load(value_cache + positions * WIDTH + columns, positions < start, 0.0)

    for step in tl.static_range(NEW):
        position, row = start + step, step * requests + request
        heads = qkv + row * (HEADS + 2 * KV_HEADS) * WIDTH
        if step > 0:
            cos, sin = _cos_and_sin(angles + position * WIDTH, WIDTH)
        value = tl.load(heads + (HEADS + KV_HEADS + kv_head) * WIDTH + columns)
        query, key = heads + head * WIDTH, heads + (HEADS + kv_head) * WIDTH
        query = _normed_and_rotated(query, q_weight, q_partners, cos, sin, eps, WIDTH)
        key = _normed_and_rotated(key, k_weight, k_partners, cos, sin, eps, WIDTH).to(keys.dtype)
        keys = tl.where(positions == position, key[None, :], keys)
        values = tl.where(positions == position, value[None, :], values)
        scores = tl.sum(keys.to(tl.float32) * query[None, :], 1, keep_dims=True) * WIDTH**-0.5
        scores = tl.where(positions <= position, scores, float("-inf"))
        weights = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
        mixed = tl.sum(weights * values.to(tl.float32), 0) / tl.sum(weights, 0)
        tl.store(out + (row * HEADS + head) * WIDTH + columns, mixed)
        if head % (HEADS // KV_HEADS) == 0:
            tl.store(key_cache + position * WIDTH + columns, key)
            tl.store(value_cache + position * WIDTH + columns, value)


@triton.jit(do_not_specialize=["axis_stride"])
def apply_rope(
    out,
    qkv,
    positions,
    angles,
    q_norm,
    k_norm,
    eps,
    axis_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT_PAIRS: tl.constexpr,
    WIDTH_PAIRS: tl.constexpr,
    PDL: tl.constexpr,
):
    """One program for each row and each head of queries or keys."""
    row, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    norm = q_norm
    if head >= HEADS:
        norm = k_norm
    weight, partner_weight = _with_partners(norm, WIDTH)
    pairs = columns % (WIDTH // 2)
    axes = pairs % 3
    axes = tl.where(pairs // 3 < tl.where(axes == 1, HEIGHT_PAIRS, WIDTH_PAIRS), axes, 0)
    await_inputs(PDL)
    cos, sin = _cos_and_sin(angles + tl.load(positions + axes * axis_stride + row) * WIDTH, WIDTH)
    own = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * WIDTH
    rotated = _normed_and_rotated(own, weight, partner_weight, cos, sin, eps, WIDTH)
    tl.store(out + (row * (HEADS + KV_HEADS) + head) * WIDTH + columns, rotated)
