"""The routing kernels. `fused` launches them and `reference` says what they compute.

A kernel leaves its router's logits as they are. The write gates and the mixing matrix are
worked out by the kernel that merges with them, while that one waits for its operands.

With PDL (programmatic dependent launch) a kernel may start before the previous one has
ended. Only weights are read before `await_inputs`.
"""

import triton
import triton.language as tl

from vllm_loop_plugin.families.sensenova.kernels.routing import reference
from vllm_loop_plugin.families.sensenova.kernels.routing.triton_merge import (
    load_operands,
    load_streams,
    merge,
    merge_gates,
    store_streams,
    weighted_sum,
)
from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs

ROUTER_EPS = tl.constexpr(reference.ROUTER_EPS)


@triton.jit
def _dot_fp32(x, weight, total):
    """Adds x @ weight to `total` in four columns per output, with exact products.

    An FP32 weight is the sum of three BF16 values, and tensor cores sum in FP32.
    """
    high = weight.to(tl.bfloat16).to(tl.float32)
    middle = (weight - high).to(tl.bfloat16).to(tl.float32)
    parts = tl.join(tl.join(high, middle), tl.join(weight - high - middle, tl.zeros_like(high)))
    parts = tl.reshape(parts, (weight.shape[0], 4 * weight.shape[1]))
    if x.dtype == tl.bfloat16:
        total = tl.dot(x, parts.to(tl.bfloat16), total)
    else:  # FP16 values fit TF32
        precision: tl.constexpr = "tf32" if x.dtype == tl.float16 else "ieee"
        total = tl.dot(x.to(tl.float32), parts, total, input_precision=precision)
    return total


@triton.jit
def _add_three(a0, b0, c0, a1, b1, c1):
    return a0 + a1, b0 + b1, c0 + c1


@triton.jit
def _normed_read(streams, read_logits, norm_weight, eps, PRE_SCALE: tl.constexpr, H: tl.constexpr):
    gates = ()
    for j in tl.static_range(len(streams)):
        gates += (tl.sigmoid(read_logits[j]),)
    read = weighted_sum(gates, streams)
    if PRE_SCALE != 1.0:
        read = (read.to(tl.float32) * PRE_SCALE).to(read.dtype)
    x = read.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / H + eps)
    return (x * scale * (1.0 + norm_weight.to(tl.float32))).to(read.dtype)


@triton.jit
def route_few(
    update_ptr,
    residual_ptr,
    logits_ptr,
    weight_ptr,
    bias_ptr,
    norm_weight_ptr,
    normed_out,
    streams_out,
    logits_out,
    eps,
    PRE_SCALE: tl.constexpr,
    ITERATIONS: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
):
    """All of `route` in one launch, on a grid of (tokens, ROWS / S).

    One SM's weight reads bound the time, so a token's programs take S rows of
    the router each and all repeat the merge. The first has the read gates and finishes the
    sublayer's input; the second stores the streams.
    """
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)
    first_row = tl.program_id(1) * S
    weights, biases = (), ()
    for i in tl.static_range(S):
        biases += (tl.load(bias_ptr + first_row + i),)
        weights += load_streams(weight_ptr, first_row + i, column, S, H)
    norm_weight = tl.load(norm_weight_ptr + column, column < H, 0.0)

    await_inputs(PDL)
    operands = load_operands(update_ptr, residual_ptr, logits_ptr, token, column, S, H)
    tl.debug_barrier()  # or the assembler moves these loads behind Sinkhorn's rounds
    gates = merge_gates(logits_ptr, token, S, ROWS, ITERATIONS)
    streams = merge(operands, gates, S)
    if first_row == S:
        store_streams(streams_out, streams, token, column, H)

    logits, zeros = (), tl.zeros((BLOCK_H,), tl.float32)
    for i in tl.static_range(0, S, 2):  # two rows and the squares share one reduction
        even, odd, squares = zeros, zeros, zeros
        for j in tl.static_range(S):
            x = streams[j].to(tl.float32)
            even = tl.fma(x, weights[i * S + j], even)
            odd = tl.fma(x, weights[i * S + S + j], odd)
            squares = tl.fma(x, x, squares)
        even_sum, odd_sum, square_sum = tl.reduce((even, odd, squares), 0, _add_three)
        scale = tl.rsqrt(square_sum / (S * H) + ROUTER_EPS)
        logits += (even_sum * scale + biases[i], odd_sum * scale + biases[i + 1])
    for i in tl.static_range(S):
        tl.store(logits_out + token * ROWS + first_row + i, logits[i])
    if first_row == 0:
        normed = _normed_read(streams, logits, norm_weight, eps, PRE_SCALE, H)
        store_streams(normed_out, (normed,), token, column, H)


@triton.jit(do_not_specialize=["num_tokens"])
def merge_and_project(
    update_ptr,
    residual_ptr,
    logits_ptr,
    weight_ptr,
    streams_out,
    partials_out,
    num_tokens,
    ITERATIONS: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    SLAB: tl.constexpr,
    PDL: tl.constexpr,
):
    """The first half of `route` for many tokens, on a grid of (token tiles, slabs of columns).

    Tokens of a tile share each load of the router. `partials_out` is
    [tokens, slabs, ROWS + 1]: a slab's dot products, then its sum of squares.
    """
    # A tile past the end repeats the last token, and stores the same values again.
    token = tl.minimum(tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T), num_tokens - 1)
    token = token.to(tl.int64)[:, None]
    slab, row = tl.program_id(1), tl.arange(0, PADDED_ROWS)[None, :]
    dots = tl.zeros((BLOCK_T, 4 * PADDED_ROWS), tl.float32)
    squares = tl.zeros((BLOCK_T, BLOCK_H), tl.float32)

    await_inputs(PDL)
    gates = merge_gates(logits_ptr, token, S, ROWS, ITERATIONS)
    for start in range(0, SLAB, BLOCK_H):
        column = slab * SLAB + start + tl.arange(0, BLOCK_H)
        operands = load_operands(update_ptr, residual_ptr, logits_ptr, token, column[None, :], S, H)
        streams = merge(operands, gates, S)
        store_streams(streams_out, streams, token, column[None, :], H)
        for j in tl.static_range(S):
            weight_tile = weight_ptr + (row * S + j) * H + column[:, None]
            weight = tl.load(weight_tile, (row < ROWS) & (column[:, None] < H), 0.0)
            dots = _dot_fp32(streams[j], weight, dots)
            x = streams[j].to(tl.float32)
            squares = tl.fma(x, x, squares)
    partials = partials_out + (token * tl.num_programs(1) + slab) * (ROWS + 1)
    tl.store(partials + row, tl.sum(tl.reshape(dots, (BLOCK_T, PADDED_ROWS, 4)), 2), row < ROWS)
    tl.store(partials + ROWS, tl.sum(squares, 1, keep_dims=True))


@triton.jit
def read_and_norm(
    streams_ptr,
    partials_ptr,
    bias_ptr,
    norm_weight_ptr,
    normed_out,
    logits_out,
    eps,
    PRE_SCALE: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    SLABS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
):
    """The second half of `route` for many tokens, one program a token."""
    # Last token first: the streams written last are still in L2.
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    column, row = tl.arange(0, BLOCK_H), tl.arange(0, PADDED_ROWS)
    norm_weight = tl.load(norm_weight_ptr + column, column < H, 0.0)
    bias = tl.load(bias_ptr + row, row < ROWS, 0.0)

    await_inputs(PDL)
    streams = load_streams(streams_ptr, token, column, S, H)
    partials = partials_ptr + (token * SLABS + tl.arange(0, SLABS)) * (ROWS + 1)
    totals = tl.sum(tl.load(partials[:, None] + row[None, :], row[None, :] < ROWS, 0.0), 0)
    squares = tl.sum(tl.load(partials + ROWS))
    logits = totals * tl.rsqrt(squares / (S * H) + ROUTER_EPS) + bias
    tl.store(logits_out + token * ROWS + row, logits, row < ROWS)
    read_logits = ()
    for j in tl.static_range(S):
        read_logits += (tl.sum(tl.where(row == j, logits, 0.0)),)
    normed = _normed_read(streams, read_logits, norm_weight, eps, PRE_SCALE, H)
    store_streams(normed_out, (normed,), token, column, H)


@triton.jit
def merge_and_average(
    update_ptr,
    streams_ptr,
    logits_ptr,
    hidden_out,
    ITERATIONS: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
):
    """`collapse`, one program a token."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)
    await_inputs(PDL)
    operands = load_operands(update_ptr, streams_ptr, logits_ptr, token, column, S, H)
    gates = merge_gates(logits_ptr, token, S, ROWS, ITERATIONS)
    streams = merge(operands, gates, S)
    total = streams[0].to(tl.float32)
    for j in tl.static_range(1, S):
        total += streams[j].to(tl.float32)
    store_streams(hidden_out, ((total / S).to(streams[0].dtype),), token, column, H)
