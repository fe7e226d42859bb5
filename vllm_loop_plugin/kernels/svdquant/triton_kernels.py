"""Triton kernels on the weights of `layout`, for any number of tokens and any NVIDIA card.

A prepared row is a token's K smoothed inputs, then its down-projection over each of SLICES ranges
of inputs. To the product, the branch is only SLICES * RANK more inputs.
"""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.svdquant import reference
from vllm_loop_plugin.kernels.svdquant.layout import Codes

SIGNED, WITH_OFFSETS, FP4 = (tl.constexpr(int(codes)) for codes in Codes)
SHIFT, E4M3_MAX = tl.constexpr(reference.UNSIGNED_SHIFT), tl.constexpr(reference.E4M3_MAX)
UNSCALE = tl.constexpr(128.0)  # a decoded FP4 weight is this much too small


@triton.jit
def _start(PDL: tl.constexpr):
    """Lets the next kernel fetch its weights, then waits for the kernel ahead to end."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def _round_mantissa(value, SMALLEST_NORMAL: tl.constexpr, BITS: tl.constexpr):
    """Adding a large number makes FP32 drop the other bits, with ties to even."""
    size = tl.maximum(tl.abs(value), SMALLEST_NORMAL).to(tl.int32, bitcast=True)
    large = (size & 0x7F800000).to(tl.float32, bitcast=True) * (1.5 * 2.0 ** (23 - BITS))
    return (value + large) - large


@triton.jit
def _round_activations(z, CODES: tl.constexpr, UNSIGNED: tl.constexpr):
    """`reference.round_activations`. Clamping first also keeps the rounding from being fused."""
    GROUP: tl.constexpr = 16 if CODES == FP4 else 64
    HIGHEST: tl.constexpr = 6.0 if CODES == FP4 else 15.0 if UNSIGNED else 7.0
    LOWEST: tl.constexpr = -6.0 if CODES == FP4 else 0.0 if UNSIGNED else -8.0
    groups = z.to(tl.float32).reshape(z.shape[0], z.shape[1] // GROUP, GROUP)
    scales = tl.max(tl.abs(groups), 2, keep_dims=True) * (1 / HIGHEST)
    if CODES == FP4:
        scales = tl.minimum(scales, E4M3_MAX)
    ratios = groups * tl.div_rn(1.0, tl.maximum(scales, 1e-37))
    ratios = tl.minimum(tl.maximum(ratios, LOWEST), HIGHEST)
    if CODES == FP4:
        rounded = _round_mantissa(ratios, 1.0, 1) * _round_mantissa(scales, 2.0**-6, 3)
    else:
        rounded = ((ratios + 1.5 * 2.0**23) - 1.5 * 2.0**23) * scales.to(z.dtype).to(tl.float32)
    return rounded.reshape(z.shape).to(z.dtype)


@triton.jit(do_not_specialize=["tokens"])
def prepare(
    prepared,  # [tokens, K + SLICES * RANK]
    x,  # [tokens, K]
    smoothing,
    down,
    tokens,
    K: tl.constexpr,
    RANK: tl.constexpr,
    SLICES: tl.constexpr,
    CODES: tl.constexpr,
    ROUNDS: tl.constexpr,
    UNSIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
):
    """Smooths, rounds and projects down. The grid is (token blocks, slices, rank blocks)."""
    T: tl.constexpr = x.dtype.element_ty
    STEPS: tl.constexpr = (K + BLOCK_K * SLICES - 1) // (BLOCK_K * SLICES)
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    ranks = (tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R))[None, :]
    prepared += rows * (K + SLICES * RANK)
    sums = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    _start(PDL)
    for step in range(STEPS):
        k = (tl.program_id(1) * STEPS + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        present = (rows < tokens) & (k < K)[None, :]
        z = tl.load(x + rows * K + k[None, :], present, other=0.0)
        if RANK > 0:
            weights = tl.load(down + ranks * K + k[:, None], (ranks < RANK) & (k < K)[:, None], 0.0)
            sums = tl.dot(z, weights, sums)
        if UNSIGNED:
            z = (z.to(tl.float32) + SHIFT).to(T)
        divisors = tl.load(smoothing + k, k < K, other=1.0).to(tl.float32)
        z = (z.to(tl.float32) / divisors[None, :]).to(T)
        if ROUNDS:
            z = _round_activations(z, CODES, UNSIGNED)
        tl.store(prepared + k[None, :], z, present & (tl.program_id(2) == 0))
    if RANK > 0:
        to = prepared + K + tl.program_id(1) * RANK + ranks
        tl.store(to, sums.to(T), (rows < tokens) & (ranks < RANK))


@triton.jit
def _halves(words, T: tl.constexpr):
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(T, bitcast=True)


@triton.jit
def _nibble_pairs(words, PAIR: tl.constexpr, CODES: tl.constexpr, T: tl.constexpr):
    """Nibbles PAIR and PAIR + 4 of each word as 16-bit numbers, along a new last axis."""
    nibbles = (words >> 4 * PAIR) & 0x000F000F
    if CODES != FP4:  # 128 + code, or 1024 + code
        bits = nibbles | (0x43004300 if T.is_bf16() else 0x64006400)
    elif T.is_bf16():  # the value times 2^-126; one multiplication makes both shifts
        bits = (nibbles * 0x1040) & -0x7E3F7E40
    else:  # the value times 2^-14
        bits = (nibbles & 0x00080008) << 12 | (nibbles & 0x00070007) << 9
    return _halves(bits, T)


@triton.jit
def _load_planes(scales, plane, tile, PADDED_N, TILES: tl.constexpr, T: tl.constexpr):
    """Two planes of scales or offsets as [64 * TILES, 1]. Only whole words are fetched ahead."""
    pair = tl.arange(0, 32 * TILES)  # outputs 8 apart
    at = (plane + pair % 32 // 16) * (PADDED_N // 4) + (tile + pair // 32) * 16
    words = tl.load(scales.to(tl.pointer_type(tl.int32)) + at + pair % 8 * 2 + pair % 16 // 8)
    return _halves(words, T).reshape(4 * TILES, 8, 2).permute(0, 2, 1).reshape(64 * TILES, 1)


@triton.jit
def _load_e4m3(scales, step, tile, PADDED_N, TILES: tl.constexpr):
    """Four groups' scales as FP16 [64 * TILES, 4, 1], times 2^-8."""
    pair, groups = tl.arange(0, 32 * TILES)[:, None], 4 * step + tl.arange(0, 4)[None, :]
    at = groups * (PADDED_N // 4) + (tile + pair // 32) * 16 + pair % 8 * 2 + pair % 32 // 16
    words = tl.load(scales.to(tl.pointer_type(tl.int32)) + at) >> pair % 16 // 8 * 16
    both = _halves((words & 0xFF) << 7 | (words & 0xFF00) << 15, tl.float16)
    return both.reshape(4 * TILES, 8, 4, 2).permute(0, 3, 1, 2).reshape(64 * TILES, 4, 1)


@triton.jit
def _decode(
    codes,
    scales,
    step,
    tile,
    PADDED_N: tl.constexpr,
    CODES: tl.constexpr,
    TILES: tl.constexpr,
    T: tl.constexpr,
    WIDE: tl.constexpr,
):
    """[64 * TILES, 64] weights from output 64 * tile and input 64 * step on, computed in WIDE."""
    rows = (4 * step + tl.arange(0, 4))[:, None]
    words = tl.load(codes + rows * (2 * PADDED_N) + 128 * tile + tl.arange(0, 128 * TILES)[None, :])
    first = tl.join(_nibble_pairs(words, 0, CODES, T), _nibble_pairs(words, 1, CODES, T))
    second = tl.join(_nibble_pairs(words, 2, CODES, T), _nibble_pairs(words, 3, CODES, T))
    values = tl.join(first, second).reshape(4, TILES, 8, 4, 4, 2, 2, 2)
    values = values.permute(1, 4, 7, 2, 0, 6, 3, 5).reshape(64 * TILES, 64)
    if CODES == FP4:
        scale = _load_e4m3(scales, step, tile, PADDED_N, TILES).to(tl.float32)
        scale = (scale * (2.0**127 if T.is_bf16() else 2.0**15)).to(WIDE)
        blocks = values.to(WIDE).reshape(64 * TILES, 4, 16) * scale
        weights = blocks.reshape(64 * TILES, 64)
    else:
        PLANES: tl.constexpr = 2 if CODES == SIGNED else 4
        ZERO: tl.constexpr = (128 if T.is_bf16() else 1024) + (8 if CODES == SIGNED else 0)
        values = values.to(WIDE) - tl.full((1, 1), ZERO, WIDE)
        scale = _load_planes(scales, step * PLANES, tile, PADDED_N, TILES, T).to(WIDE)
        if CODES == SIGNED:
            weights = values * scale
        else:
            offset = _load_planes(scales, step * PLANES + 2, tile, PADDED_N, TILES, T).to(WIDE)
            weights = tl.fma(
                values, scale.broadcast_to(values.shape), offset.broadcast_to(values.shape)
            )
    return weights


@triton.jit(do_not_specialize=["tokens"])
def product(
    y,  # [tokens, N], or FP32 [SPLIT, tokens, N]
    prepared,  # [tokens, K + SLICES * RANK]
    codes,
    scales,
    factors,
    up,
    bias,
    tokens,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    SLICES: tl.constexpr,
    CODES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILES: tl.constexpr,
    SPLIT: tl.constexpr,
    PDL: tl.constexpr,
):
    """Computes y^T, since only the first operand of `wgmma` can stay in registers.

    The grid is (blocks of tokens, blocks of 64 * TILES outputs, ranges of inputs).
    """
    T: tl.constexpr = prepared.dtype.element_ty
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    tile, part = tl.program_id(1) * TILES, tl.program_id(2)
    n = (64 * tile + tl.arange(0, 64 * TILES))[:, None]
    prepared += tl.minimum(rows, tokens - 1) * (K + SLICES * RANK)
    sums = tl.zeros((64 * TILES, BLOCK_M), tl.float32)
    _start(PDL)
    for step in range(part * (K // 64) // SPLIT, (part + 1) * (K // 64) // SPLIT):
        weights = _decode(codes, scales, step, tile, PADDED_N, CODES, TILES, T, T)
        sums = tl.dot(weights, tl.load(prepared + 64 * step + tl.arange(0, 64)[:, None]), sums)
    if CODES == FP4:
        sums *= tl.load(factors + n) * UNSCALE
    if RANK > 0:
        BLOCK_R: tl.constexpr = 32 if RANK % 32 == 0 else 16
        ranks = tl.arange(0, BLOCK_R)
        for step in range(part, SLICES * RANK // BLOCK_R, SPLIT):
            weights = tl.load(up + n * RANK + step % (RANK // BLOCK_R) * BLOCK_R + ranks[None, :])
            sums = tl.dot(weights, tl.load(prepared + K + step * BLOCK_R + ranks[:, None]), sums)
    if bias is not None:
        sums += tl.load(bias + n, (n < N) & (part == 0), other=0.0).to(tl.float32)
    to = y + (part * tokens + rows) * N + n
    tl.store(to, sums.to(y.dtype.element_ty), (rows < tokens) & (n < N))


@triton.jit(do_not_specialize=["tokens"])
def add_parts(
    y, parts, tokens, N: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    at, size = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tokens * N
    total = tl.zeros((BLOCK,), tl.float32)
    _start(PDL)
    for part in tl.static_range(SPLIT):
        total += tl.load(parts + part * size + at, at < size)
    tl.store(y + at, total.to(y.dtype.element_ty), at < size)


@triton.jit(do_not_specialize=["first_tile"])
def decode(
    dense,  # [outputs, K + SLICES * RANK]
    codes,
    scales,
    factors,
    smoothing,
    down,
    up,
    first_tile,
    PADDED_N: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    SLICES: tl.constexpr,
    CODES: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Rows of a matrix for raw inputs or, with SLICES, for prepared ones.

    The grid is (blocks of 64 inputs, blocks of 64 * TILES outputs).
    """
    T: tl.constexpr = dense.dtype.element_ty
    step, tile = tl.program_id(0), first_tile + tl.program_id(1) * TILES
    n = (64 * tile + tl.arange(0, 64 * TILES))[:, None]
    k, ranks = (64 * step + tl.arange(0, 64))[None, :], tl.arange(0, 16)
    dense += (n - 64 * first_tile) * (K + SLICES * RANK)
    weights = _decode(codes, scales, step, tile, PADDED_N, CODES, TILES, T, tl.float32)
    if CODES == FP4:
        weights *= tl.load(factors + n) * UNSCALE
    if SLICES == 0 and smoothing is not None:
        weights *= 1 / tl.load(smoothing + k).to(tl.float32)
    if SLICES == 0 and RANK > 0:
        for rank in tl.range(0, RANK, 16, loop_unroll_factor=2):
            ups = tl.load(up + n * RANK + rank + ranks[None, :])
            weights = tl.dot(ups, tl.load(down + (rank + ranks)[:, None] * K + k), weights)
    _start(PDL)  # `dense` may still be in use
    tl.store(dense + k, weights.to(T))
    if SLICES * RANK > 0:
        for extra in range(step, SLICES * RANK // 16, K // 64):
            ups = tl.load(up + n * RANK + extra % (RANK // 16) * 16 + ranks[None, :])
            tl.store(dense + K + extra * 16 + ranks[None, :], ups)
