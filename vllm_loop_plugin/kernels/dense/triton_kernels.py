"""The prologue and the epilogue as kernels of their own, around cuBLAS."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs


@triton.jit
def add_and_norm(
    x_ptr,
    residual_ptr,
    norm_ptr,
    total_out,
    normed_out,
    x_stride,
    eps,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    norm = tl.load(norm_ptr + k, k < K, 0.0).to(tl.float32)
    await_inputs(PDL)
    total = tl.load(x_ptr + token * x_stride + k, k < K, 0.0)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + token * K + k, k < K, 0.0)
        tl.store(total_out + token * K + k, total, k < K)
    wide = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / K + eps)
    tl.store(normed_out + token * K + k, wide * scale * norm, k < K)


@triton.jit
def gate(both_ptr, y_out, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    gates = tl.load(both_ptr + token * 2 * N + n, n < N, 0.0).to(tl.float32)
    up = tl.load(both_ptr + token * 2 * N + N + n, n < N, 0.0).to(tl.float32)
    tl.store(y_out + token * N + n, gates * tl.sigmoid(gates) * up, n < N)
