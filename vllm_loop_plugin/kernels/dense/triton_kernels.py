"""The epilogue as a kernel of its own, after cuBLAS."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs


@triton.jit
def gate(both_ptr, y_out, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    gates = tl.load(both_ptr + token * 2 * N + n, n < N, 0.0).to(tl.float32)
    up = tl.load(both_ptr + token * 2 * N + N + n, n < N, 0.0).to(tl.float32)
    tl.store(y_out + token * N + n, gates * tl.sigmoid(gates) * up, n < N)
