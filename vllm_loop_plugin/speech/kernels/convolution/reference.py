"""The specification, in PyTorch. Signals are [time, channels], and sums are in FP32."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Convolution(NamedTuple):
    weight: Tensor  # [outputs, taps, inputs]
    bias: Tensor
    dilation: int
    padding: int  # zeros before the signal
    # [2, outputs] FP32: Snake is y + gain * sin(frequency * y) ** 2, with the frequencies first
    snake: Tensor | None

    def output_length(self, length: int) -> int:
        return length + self.padding - (self.weight.shape[1] - 1) * self.dilation


def convolve(
    x: Tensor, layer: Convolution, residual: Tensor | None = None, keeps_sum: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The activated output, and with `keeps_sum` the one before Snake."""
    padded = functional.pad(x.float().T, (layer.padding, 0))
    weight, bias = layer.weight.float().mT, layer.bias.float()
    total = functional.conv1d(padded, weight, bias, dilation=layer.dilation).T
    y = total = total if residual is None else total + residual
    if layer.snake is not None:
        y = total + layer.snake[1] * torch.sin(layer.snake[0] * total) ** 2
    return y.to(x.dtype).contiguous(), total.to(x.dtype).contiguous() if keeps_sum else None
