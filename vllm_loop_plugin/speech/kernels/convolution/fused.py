"""Launches the kernel, with the arguments of `reference.convolve`."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from vllm_loop_plugin.kernels.runtime.ops import pdl_options
from vllm_loop_plugin.speech.kernels.convolution import triton_kernels
from vllm_loop_plugin.speech.kernels.convolution.reference import Convolution


class Tiles(NamedTuple):
    times: int
    outputs: int
    inputs: int
    warps: int


def tiles_for(layer: Convolution) -> Tiles:
    """The fastest on an H200 for Code2Wav's layers. None needs over 96 KiB of shared memory."""
    outputs, taps, inputs = layer.weight.shape
    block_inputs = 64 if inputs % 64 == 0 else 32
    if outputs <= 16 or outputs % 128 == 64:
        return Tiles(128, 16 if outputs <= 16 else 64, block_inputs, warps=4)
    if taps > 1 and inputs >= 768:
        return Tiles(128, 128, block_inputs, warps=8)
    return Tiles(64, 128, block_inputs, warps=4)


def convolve(
    x: Tensor, layer: Convolution, residual: Tensor | None = None, keeps_sum: bool = False
) -> tuple[Tensor, Tensor | None]:
    """All tensors are contiguous."""
    (outputs, taps, inputs), length = layer.weight.shape, layer.output_length(len(x))
    y, tiles = x.new_empty(length, outputs), tiles_for(layer)
    total = torch.empty_like(y) if keeps_sum else None
    triton_kernels.convolve[cdiv(outputs, tiles.outputs), cdiv(length, tiles.times)](
        y, total, x, layer.weight, layer.bias, layer.snake, residual, length,
        INPUTS=inputs, OUTPUTS=outputs, TAPS=taps, DILATION=layer.dilation, PADDING=layer.padding,
        BLOCK_TIMES=tiles.times, BLOCK_OUTPUTS=tiles.outputs, BLOCK_INPUTS=tiles.inputs,
        num_warps=tiles.warps, num_stages=3, **pdl_options(x.device),
    )  # fmt: skip
    return y, total
