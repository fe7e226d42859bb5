"""The merge that every routing kernel starts with, as Triton device functions.

`token` and `column` are a scalar and a vector, or `[tokens, 1]` and `[1, columns]`.
Streams, logits and gates are tuples, so that each thread holds all streams of its columns.
"""

import triton
import triton.language as tl

from vllm_loop_plugin.families.sensenova.kernels.routing.triton_sinkhorn import sinkhorn


@triton.jit
def load_streams(streams_ptr, token, column, S: tl.constexpr, H: tl.constexpr):
    streams = ()
    for j in tl.static_range(S):
        streams += (tl.load(streams_ptr + (token * S + j) * H + column, column < H, 0.0),)
    return streams


@triton.jit
def store_streams(streams_ptr, streams, token, column, H: tl.constexpr):
    for j in tl.static_range(len(streams)):
        tl.store(streams_ptr + (token * len(streams) + j) * H + column, streams[j], column < H)


@triton.jit
def load_operands(
    update_ptr, residual_ptr, logits_ptr, token, column, S: tl.constexpr, H: tl.constexpr
):
    """The update, then what it merges with: S streams, a plain residual or nothing."""
    operands = load_streams(update_ptr, token, column, 1, H)
    if logits_ptr is not None:
        operands += load_streams(residual_ptr, token, column, S, H)
    elif residual_ptr is not None:
        operands += load_streams(residual_ptr, token, column, 1, H)
    return operands


@triton.jit
def merge_gates(logits_ptr, token, S: tl.constexpr, ROWS: tl.constexpr, ITERATIONS: tl.constexpr):
    """The S write gates, then the mixing matrix if there is one. Empty after a plain layer."""
    gates = ()
    if logits_ptr is not None:
        logits = ()
        for row in tl.static_range(S, ROWS):
            logits += (tl.load(logits_ptr + token * ROWS + row),)
        for i in tl.static_range(S):
            gates += (2.0 * tl.sigmoid(logits[i]),)
        if ROWS > 2 * S:
            gates += sinkhorn(logits[S:], S, ITERATIONS)
    return gates


@triton.jit
def weighted_sum(gates, streams):
    """Gates rounded to the streams' dtype, the sum taken in FP32 and rounded once."""
    dtype: tl.constexpr = streams[0].dtype
    total = gates[0].to(dtype).to(tl.float32) * streams[0].to(tl.float32)
    for j in tl.static_range(1, len(streams)):
        total = tl.fma(gates[j].to(dtype).to(tl.float32), streams[j].to(tl.float32), total)
    return total.to(dtype)


@triton.jit
def merge(operands, gates, S: tl.constexpr):
    """The new streams. Launch with `enable_fp_fusion=False`: the product is rounded."""
    update = operands[0]
    streams = ()
    for i in tl.static_range(S):
        if len(gates) > 0:
            kept = operands[1 + i]
            if len(gates) > S:
                kept = weighted_sum(gates[S + i * S : S + i * S + S], operands[1:])
            streams += (kept + gates[i].to(update.dtype) * update,)
        elif len(operands) > 1:
            streams += (update + operands[1],)
        else:
            streams += (update,)
    return streams
