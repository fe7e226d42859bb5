"""Sinkhorn's rounds as Triton device functions.

A matrix is a tuple of S * S entries in row order, each a scalar or one value per token.
Rounds on logarithms, as the reference runs them, are a long chain of exponentials. But after
one such round no row or column can underflow whole, so the next ones can work on plain
scale factors for the rows and columns.
"""

import triton
import triton.language as tl

# An entry grows at most 16-fold a round, so one that underflowed stays negligible this long.
ROUNDS_PER_EXP = tl.constexpr(20)


@triton.jit
def _transpose(matrix, S: tl.constexpr):
    transposed = ()
    for index in tl.static_range(S * S):
        transposed += (matrix[index % S * S + index // S],)
    return transposed


@triton.jit
def _normalize_log_rows(logs, S: tl.constexpr):
    normalized = ()
    for i in tl.static_range(S):
        largest = logs[i * S]
        for j in tl.static_range(1, S):
            largest = tl.maximum(largest, logs[i * S + j])
        total = tl.exp(logs[i * S] - largest)
        for j in tl.static_range(1, S):
            total += tl.exp(logs[i * S + j] - largest)
        for j in tl.static_range(S):
            normalized += (logs[i * S + j] - largest - tl.log(total),)
    return normalized


@triton.jit
def _exp(logs):
    matrix = ()
    for index in tl.static_range(len(logs)):
        matrix += (tl.exp(logs[index]),)
    return matrix


@triton.jit
def _row_factors(matrix, column_factors, S: tl.constexpr):
    factors = ()
    for i in tl.static_range(S):
        total = matrix[i * S] * column_factors[0]
        for j in tl.static_range(1, S):
            total = tl.fma(matrix[i * S + j], column_factors[j], total)
        factors += (1.0 / total,)
    return factors


@triton.jit
def _sinkhorn_any(logs, S: tl.constexpr, ITERATIONS: tl.constexpr):
    for done in range(0, ITERATIONS, ROUNDS_PER_EXP):
        logs = _transpose(_normalize_log_rows(logs, S), S)
        logs = _transpose(_normalize_log_rows(logs, S), S)
        matrix, rows = _exp(logs), ()
        for _ in tl.static_range(S):
            rows += (tl.full(logs[0].shape, 1.0, tl.float32),)
        columns = rows
        for _round in range(1, min(ROUNDS_PER_EXP, ITERATIONS - done)):
            rows = _row_factors(matrix, columns, S)
            columns = _row_factors(_transpose(matrix, S), rows, S)
        scaled = ()
        for index in tl.static_range(S * S):
            scaled += (logs[index] + tl.log(rows[index // S]) + tl.log(columns[index % S]),)
        logs = scaled
    return _exp(logs)


@triton.jit
def _sinkhorn_2x2(logs, ITERATIONS: tl.constexpr):
    """With two streams, a round needs no division either."""
    logs = _normalize_log_rows(logs, 2)
    a, c = tl.sigmoid(logs[0] - logs[2]), tl.sigmoid(logs[2] - logs[0])
    b, d = tl.sigmoid(logs[1] - logs[3]), tl.sigmoid(logs[3] - logs[1])
    # Only the ratio of two factors counts, and 1/x : 1/y is y : x. That makes a round a
    # linear map of the row factors. Divided by its growth, it keeps them near 1.
    root = tl.sqrt(a * d) + tl.sqrt(b * c)
    shrink = 1.0 / (root * root)
    stay, up, down = (a * d + b * c) * shrink, 2.0 * c * d * shrink, 2.0 * a * b * shrink
    top, bottom = tl.full(a.shape, 1.0, tl.float32), tl.full(a.shape, 1.0, tl.float32)
    for _ in range(1, ITERATIONS):
        top, bottom = tl.fma(stay, top, up * bottom), tl.fma(down, top, stay * bottom)
    a, b, c, d = a * top, b * top, c * bottom, d * bottom
    return a / (a + c), b / (b + d), c / (a + c), d / (b + d)


@triton.jit
def sinkhorn(logs, S: tl.constexpr, ITERATIONS: tl.constexpr):
    return _sinkhorn_2x2(logs, ITERATIONS) if S == 2 else _sinkhorn_any(logs, S, ITERATIONS)
