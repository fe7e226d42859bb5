"""Recovers a quantized layer's matrix from its outputs, whichever kernel runs it."""

from typing import Any

import torch
from torch import Tensor

_STATIC_INPUT_SCALES = ("input_scale", "input_global_scale", "input_global_scale_inv")


def recover_weight(linear: Any, like: Tensor) -> Tensor:
    """[outputs, inputs], in the dtype and on the device of `like`."""
    identity = torch.eye(linear.input_size_per_partition, dtype=like.dtype, device=like.device)

    def times(multiple: float) -> Tensor:
        return linear.quant_method.apply(linear, multiple * identity, None).float()

    multiples = [1.0]
    if any(getattr(linear, name, None) is not None for name in _STATIC_INPUT_SCALES):
        # A fixed scale clips large inputs, and rounds any one input by up to 6%. Over an octave
        # below the clipping, the roundings cancel.
        powers = (2.0**exponent for exponent in range(8, -12, -1))
        top = next((p for p in powers if times(p).norm() > 1.5 * times(p / 2).norm()), 1.0)
        multiples = [top / 4 * (1 + step / 128) for step in range(1, 128, 2)]  # never a tie
    total = sum(map(times, multiples), like.new_zeros((), dtype=torch.float32))
    return (total / sum(multiples)).T.to(like.dtype).contiguous()
