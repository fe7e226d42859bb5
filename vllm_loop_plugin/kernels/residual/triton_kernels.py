"""One program for each token. A missing operand is None, and its step compiles to nothing."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs, start_next


@triton.jit
def _normed(x, weight, eps, K: tl.constexpr):
    wide = x.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide) / K + eps) * weight.to(tl.float32)).to(x.dtype)


@triton.jit
def add_and_norm(
    branch_ptr,
    branch_stride,
    residual_ptr,
    branch_norm_ptr,
    branch_eps,
    sum_norm_ptr,
    sum_eps,
    norm_ptr,
    eps,
    total_out,
    normed_out,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    STARTS_NEXT: tl.constexpr,
    PDL: tl.constexpr,
):
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if STARTS_NEXT:
        start_next(PDL)
    if branch_norm_ptr is not None:
        branch_norm = tl.load(branch_norm_ptr + k, k < K, 0.0)
    if sum_norm_ptr is not None:
        sum_norm = tl.load(sum_norm_ptr + k, k < K, 0.0)
    if norm_ptr is not None:
        norm = tl.load(norm_ptr + k, k < K, 0.0)
    await_inputs(PDL)
    total = tl.load(branch_ptr + token * branch_stride + k, k < K, 0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + token * K + k, k < K, 0.0)
    if branch_norm_ptr is not None:
        total = _normed(total, branch_norm, branch_eps, K)
    if residual_ptr is not None:
        total += residual
    if sum_norm_ptr is not None:
        total = _normed(total, sum_norm, sum_eps, K)
    if total_out is not None:
        tl.store(total_out + token * K + k, total, k < K)
    if norm_ptr is not None:
        tl.store(normed_out + token * K + k, _normed(total, norm, eps, K), k < K)
