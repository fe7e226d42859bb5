"""RoPE for any number of tokens, with a bias before it and the write to the cache after it."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs, start_next


@triton.jit
def _load_pairs(rows, is_head, D: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr):
    """`rows` point to heads. Returns the first and the second value of each pair that turns."""
    if INTERLEAVED:
        d = tl.arange(0, BLOCK)[None, :]
        whole = tl.load(rows + d, is_head & (d < D), 0.0).to(tl.float32)
        first, second = tl.split(tl.reshape(whole, [rows.shape[0], BLOCK // 2, 2]))
    else:
        d = tl.arange(0, BLOCK // 2)[None, :]
        first = tl.load(rows + d, is_head & (d < D // 2), 0.0).to(tl.float32)
        second = tl.load(rows + D // 2 + d, is_head & (d < D // 2), 0.0).to(tl.float32)
    return first, second


@triton.jit
def _turn(
    rows,
    bias_rows,
    rows_out,
    is_head,
    cos,
    sin,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HAS_BIAS: tl.constexpr,
):
    a, b = _load_pairs(rows, is_head, D, BLOCK, INTERLEAVED)
    if HAS_BIAS:
        bias_a, bias_b = _load_pairs(bias_rows, is_head, D, BLOCK, INTERLEAVED)
        a, b = a + bias_a, b + bias_b
    first, second = a * cos - b * sin, b * cos + a * sin
    if INTERLEAVED:
        d = tl.arange(0, BLOCK)[None, :]
        tl.store(rows_out + d, tl.interleave(first, second), is_head & (d < D))
    else:
        d = tl.arange(0, BLOCK // 2)[None, :]
        tl.store(rows_out + d, first, is_head & (d < D // 2))
        tl.store(rows_out + D // 2 + d, second, is_head & (d < D // 2))


@triton.jit
def rotate(
    q_ptr,
    k_ptr,
    v_ptr,
    q_stride,
    k_stride,
    v_stride,
    positions_ptr,
    angles_ptr,
    bias_ptr,  # any pointer, without a bias
    q_out,
    k_out,  # the cache, if there are slots
    slots_ptr,
    page_size,
    page_stride,
    head_stride,
    key_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    is_kv_head, pair, at = head < KV_HEADS, tl.arange(0, BLOCK // 2)[None, :], head * D
    if slots_ptr is not None:  # a decode step's positions and slots were written long ago
        start_next(PDL)
        slot = tl.load(slots_ptr + token)
        is_kv_head &= slot >= 0
        k_rows = k_out + slot // page_size * page_stride + slot % page_size * key_stride
        k_rows += head.to(tl.int64) * head_stride
    else:
        await_inputs(PDL)
        k_rows = k_out + token * KV_HEADS * D + at
    angles_ptr += tl.load(positions_ptr + token) * D + pair
    cos = tl.load(angles_ptr, pair < D // 2, 0.0).to(tl.float32)
    sin = tl.load(angles_ptr + D // 2, pair < D // 2, 0.0).to(tl.float32)
    if slots_ptr is not None:
        await_inputs(PDL)
        d = tl.arange(0, BLOCK)[None, :]
        values = tl.load(v_ptr + token * v_stride + at + d, is_kv_head & (d < D))

    q_rows, k_bias = q_out + token * HEADS * D + at, bias_ptr + HEADS * D + at
    q_ptr, k_ptr = q_ptr + token * q_stride + at, k_ptr + token * k_stride + at
    _turn(q_ptr, bias_ptr + at, q_rows, head < HEADS, cos, sin, D, BLOCK, INTERLEAVED, HAS_BIAS)
    _turn(k_ptr, k_bias, k_rows, is_kv_head, cos, sin, D, BLOCK, INTERLEAVED, HAS_BIAS)
    if slots_ptr is not None:
        tl.store(k_rows + D + d, values, is_kv_head & (d < D))
