"""Rounds a whole group in one launch. Each thread owns a lane, so threads need not synchronize."""

import triton
import triton.language as tl

from vllm_loop_plugin.tools.quantize.rounding.kernels import reference

_EXPONENT, _SHIFT = tl.constexpr(reference.FP32_EXPONENT), tl.constexpr(reference.ROUNDING_SHIFT)


@triton.jit(do_not_specialize=["num_lanes"])
def round_sequentially(
    levels_ptr,
    coeffs_ptr,
    costs_ptr,
    zero_points_ptr,
    rounded_out,
    losses_out,
    num_lanes,
    GROUP: tl.constexpr,
    IS_FP4: tl.constexpr,
    BLOCK: tl.constexpr,
):
    lanes, rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, GROUP)
    mask = lanes < num_lanes
    offsets = rows.to(tl.int64)[:, None] * num_lanes + lanes[None, :]
    levels = tl.load(levels_ptr + offsets, mask[None, :], 0.0)
    if zero_points_ptr is None:
        lowest = tl.full([BLOCK], -8.0, tl.float32)
    else:
        lowest = -tl.load(zero_points_ptr + lanes, mask, 0.0)
    losses = tl.zeros([BLOCK], tl.float32)
    for j in range(GROUP):
        is_current = (rows == j)[:, None]
        exact = tl.sum(tl.where(is_current, levels, 0.0), 0)
        if IS_FP4:
            clipped = tl.minimum(tl.maximum(exact, -6.0), 6.0)
            powers = (clipped.to(tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True)
            shift = tl.maximum(powers, 1.0) * (_SHIFT / 2)
        else:
            clipped = tl.minimum(tl.maximum(exact, lowest), lowest + 15.0)
            shift = tl.full([BLOCK], _SHIFT, tl.float32)
        rounded = (clipped + shift) - shift
        losses += tl.load(costs_ptr + j) * (exact - rounded) * (exact - rounded)
        coeffs = tl.load(coeffs_ptr + rows * GROUP + j, rows > j, 0.0)
        levels = tl.where(is_current, rounded[None, :], levels - coeffs[:, None] * rounded[None, :])
    tl.store(rounded_out + offsets, levels, mask[None, :])
    tl.store(losses_out + lanes, losses, mask)
