"""What follows each GEMM: the remaining factors, the bias, and the activation or the sum."""

import triton
import triton.language as tl


@triton.jit
def _local_expert(ids_ptr, local_ids_ptr, pair):
    expert = tl.load(ids_ptr + pair).to(tl.int32)
    if local_ids_ptr is not None:
        expert = tl.load(local_ids_ptr + expert, expert >= 0, -1).to(tl.int32)
    return expert


@triton.jit
def _finish(row_ptr, factors_ptr, bias_ptr, expert, column, N: tl.constexpr, PARTS: tl.constexpr):
    """Zeros past the true width, and for an expert of another rank, whose row was never written."""
    mask, index = (column < N) & (expert >= 0), tl.maximum(expert, 0)
    factors = tl.load(factors_ptr + index * PARTS + column % PARTS)
    values = tl.load(row_ptr + column, mask, 0.0).to(tl.float32) * factors
    if bias_ptr is not None:
        values += tl.load(bias_ptr + index * N + column, mask, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def activate(
    products_ptr,
    ids_ptr,
    local_ids_ptr,
    factors_ptr,
    bias_ptr,
    inner_out,
    slope,
    cubic,
    offset,
    limit,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """On a grid of (pairs of a token and an expert, blocks of outputs)."""
    pair, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    expert = _local_expert(ids_ptr, local_ids_ptr, pair)
    row, columns = products_ptr + pair * 2 * PADDED_WIDTH, 2 * first + tl.arange(0, 2 * BLOCK)
    both = _finish(row, factors_ptr, bias_ptr, expert, columns, 2 * WIDTH, 2)
    gate, up = tl.split(tl.reshape(both, (BLOCK, 2)))
    gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    inner = gate * tl.sigmoid(gate * (slope + cubic * gate * gate)) * (up + offset)
    column = first + tl.arange(0, BLOCK)
    tl.store(inner_out + pair * PADDED_WIDTH + column, inner, column < PADDED_WIDTH)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr", "weights_ptr"])
def weighted_sum(
    products_ptr,
    ids_ptr,
    weights_ptr,
    local_ids_ptr,
    factors_ptr,
    bias_ptr,
    total_out,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED_HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """On a grid of (tokens, blocks of outputs)."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        expert, row = (
            _local_expert(ids_ptr, local_ids_ptr, pair),
            products_ptr + pair * PADDED_HIDDEN,
        )
        outputs = _finish(row, factors_ptr, bias_ptr, expert, column, HIDDEN, 1)
        total += tl.load(weights_ptr + pair) * outputs
    tl.store(total_out + token * HIDDEN + column, total, column < HIDDEN)
