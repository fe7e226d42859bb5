"""The core's initial state.

The publisher draws it anew in each forward pass. Here it has the same distribution, but is a hash
of a token's id and position. So a result depends neither on the batch, nor on how the prompt is cut
into chunks, nor on a hit in the prefix cache.
"""

import math

import torch
from torch import Tensor

_CUT = 3  # in deviations


def _shifted(bits: Tensor, by: int) -> Tensor:
    """A logical right shift of int32."""
    return (bits >> by) & ((1 << (32 - by)) - 1)


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer. Its two factors are written as int32, whose products wrap around."""
    bits = (bits ^ _shifted(bits, 16)) * (0x85EBCA6B - (1 << 32))
    bits = (bits ^ _shifted(bits, 13)) * (0xC2B2AE35 - (1 << 32))
    return bits ^ _shifted(bits, 16)


def initial_state(token_ids: Tensor, positions: Tensor, size: int, deviation: float) -> Tensor:
    """FP32 [tokens, size], from a normal distribution that is cut at three deviations."""
    seeds = _mix(_mix(positions.int() + 1) + token_ids.int())
    columns = _mix(torch.arange(1, size + 1, dtype=torch.int32, device=seeds.device))
    uniform = ((_mix(seeds[:, None] ^ columns) >> 9).float() + 0.5) / (1 << 22)  # from -1 to 1
    return (uniform * math.erf(_CUT / math.sqrt(2))).erfinv() * (math.sqrt(2) * deviation)
