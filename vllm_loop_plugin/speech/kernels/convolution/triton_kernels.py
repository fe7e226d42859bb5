"""The convolution as a GEMM, in which each tap reads the signal at its own offset."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs


@triton.jit
def _sine_squared(x):
    """Within 1e-5, in a fraction of the instructions of `tl.sin`."""
    turns = x * 0.3183098861837907
    x = (turns - tl.floor(turns + 0.5)) * 3.141592653589793
    square = x * x
    sine = x * (1 + square * (-0.16665681 + square * (0.00831238 - square * 0.00018492)))
    return sine * sine


@triton.jit(do_not_specialize=["length"])
def convolve(
    y,
    total_out,
    x,
    weight,
    bias,
    snake,
    residual,
    length,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_TIMES: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    PDL: tl.constexpr,
):
    """`length` is the output's."""
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    times = tl.program_id(1) * BLOCK_TIMES + tl.arange(0, BLOCK_TIMES)[:, None]
    inputs = tl.arange(0, BLOCK_INPUTS)
    is_output = outputs < OUTPUTS
    STEPS: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    await_inputs(PDL)
    total = tl.zeros((BLOCK_TIMES, BLOCK_OUTPUTS), tl.float32)
    for step in range(TAPS * STEPS):
        tap, channels = step // STEPS, step % STEPS * BLOCK_INPUTS + inputs
        read = times + (tap * DILATION - PADDING)
        has_signal, has_weight = (read >= 0) & (times < length), is_output
        if INPUTS % BLOCK_INPUTS:
            has_signal = has_signal & (channels[None, :] < INPUTS)
            has_weight = has_weight & (channels[:, None] < INPUTS)
        signal = tl.load(x + read * INPUTS + channels[None, :], has_signal, 0.0)
        taps = tl.load(
            weight + (outputs * TAPS + tap) * INPUTS + channels[:, None], has_weight, 0.0
        )
        total = tl.dot(signal, taps, total, input_precision="ieee")

    places, exists = times * OUTPUTS + outputs, (times < length) & is_output
    total += tl.load(bias + outputs, is_output, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + places, exists, 0.0).to(tl.float32)
    if total_out is not None:
        tl.store(total_out + places, total, exists)
    if snake is not None:
        frequency = tl.load(snake + outputs, is_output, 0.0)
        gain = tl.load(snake + OUTPUTS + outputs, is_output, 0.0)
        total += gain * _sine_squared(frequency * total)
    tl.store(y + places, total, exists)
