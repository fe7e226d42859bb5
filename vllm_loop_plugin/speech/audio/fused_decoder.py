"""Code2Wav's `decoder` in 30 kernels: each convolution also applies the activation after it."""

from typing import Any

import torch

from vllm_loop_plugin.speech.kernels.convolution.fused import convolve
from vllm_loop_plugin.speech.kernels.convolution.reference import Convolution


def _snake(activation: Any) -> torch.Tensor:
    gain = 1 / (activation.beta.float().exp() + activation.no_div_by_zero)
    return torch.stack([activation.alpha.float().exp(), gain])


def _causal(module: Any, activation: Any) -> Convolution:
    weight, snake = module.conv.weight.mT.contiguous(), activation and _snake(activation)
    return Convolution(weight, module.conv.bias, module.dilation, module.padding, snake)


def _upsampling(module: Any, activation: Any) -> Convolution:
    """Rewrites a transposed convolution as a two-tap one, with output channels for each phase."""
    (rate,), weight = module.conv.stride, module.conv.weight  # [inputs, outputs, 2 * rate]
    by_phase = weight.unflatten(2, (2, rate)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
    bias, snake = module.conv.bias.repeat(rate), _snake(activation).repeat(1, rate)
    return Convolution(by_phase.contiguous(), bias, dilation=1, padding=0, snake=snake)


class FusedDecoder:
    def __init__(self, decoder: Any) -> None:
        first, *blocks, last_activation, last = decoder
        first_acts = [*(block.block[0] for block in blocks), last_activation]
        self._first, self._last = _causal(first, first_acts[0]), _causal(last, None)
        self._blocks = []
        for block, next_act in zip(blocks, first_acts[1:], strict=True):
            _, upsampling, *units = block.block
            after = [*(unit.act1 for unit in units[1:]), next_act]
            pairs = [
                (_causal(unit.conv1, unit.act2), _causal(unit.conv2, activation))
                for unit, activation in zip(units, after, strict=True)
            ]
            self._blocks.append((_upsampling(upsampling, units[0].act1), pairs))

    def __call__(self, signal: torch.Tensor) -> torch.Tensor:
        """[1, channels, time] to [samples, 1]."""
        x, _ = convolve(signal[0].T.contiguous(), self._first)
        for upsampling, units in self._blocks:
            x, residual = convolve(x, upsampling, keeps_sum=True)
            x = x.view(-1, len(units[0][0].bias))  # interleaves the phases along the time axis
            residual = residual if residual is None else residual.view_as(x)
            for unit in units:
                inner, _ = convolve(x, unit[0])
                x, residual = convolve(inner, unit[1], residual, keeps_sum=unit is not units[-1])
        return convolve(x, self._last)[0]
