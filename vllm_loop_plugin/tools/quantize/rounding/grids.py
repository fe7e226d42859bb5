"""The values that a group of weights can take in each format, and the scales worth trying.

A group is [inputs, N]. Scales are FP32 [candidates, N], exact in the dtype that stores them.
A level is a weight in units of its scale. Each grid's `encode` builds the weight from rounded
levels [N, K] and the chosen scales [N, groups].
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.reference import E2M1, NVFP4_GROUP
from vllm_loop_plugin.kernels.w4.svdquant.reference import E4M3_MAX, INT4_GROUP, Weight

_CANDIDATES = 12


class Candidates(NamedTuple):
    scales: Tensor
    zero_points: Tensor | None = None


def _scale_factors(like: Tensor, is_thorough: bool) -> Tensor:
    """The multiples to try of the smallest scale that avoids clipping, as a column vector."""
    span = (0.85, 1.1, _CANDIDATES) if is_thorough else (0.95, 0.95, 1)
    return torch.linspace(*span, device=like.device)[:, None]


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    smallest = 2.0**-24  # FP16's smallest subnormal, so that no scale is zero
    return scales.abs().clamp(min=smallest).to(dtype).float().copysign(scales)


@dataclass(frozen=True)
class Int4:
    """Levels from -8 to 7. A negative scale mirrors the range, to favour positive weights."""

    dtype: torch.dtype
    group: ClassVar[int] = INT4_GROUP

    def candidates(self, group: Tensor, is_thorough: bool) -> Candidates:
        low, high = group.amin(0), group.amax(0)
        plain, mirrored = (high / 7.5).maximum(-low / 8.5), (high / 8.5).maximum(-low / 7.5)
        scales = torch.where(mirrored < plain, -mirrored, plain)
        return Candidates(_storable(scales * _scale_factors(group, is_thorough), self.dtype))

    def encode(self, levels: Tensor, chosen: Candidates) -> Weight:
        return Weight(levels.to(torch.int8), chosen.scales.to(self.dtype))


@dataclass(frozen=True)
class Int4WithZeroPoint:
    """Codes from 0 to 15 minus an integer zero point, which every INT4 kernel supports."""

    dtype: torch.dtype
    group: ClassVar[int] = INT4_GROUP

    def candidates(self, group: Tensor, is_thorough: bool) -> Candidates:
        low, high = group.amin(0).clamp(max=0), group.amax(0).clamp(min=0)
        scales = _storable((high - low) / 16 * _scale_factors(group, is_thorough), self.dtype)
        return Candidates(scales, (7.5 - (high + low) / 2 / scales).round().clamp(0, 15))

    def encode(self, levels: Tensor, chosen: Candidates) -> Weight:
        assert chosen.zero_points is not None
        codes = levels + chosen.zero_points.repeat_interleave(self.group, 1)
        offsets = -chosen.zero_points * chosen.scales
        return Weight(codes.to(torch.int8), chosen.scales.to(self.dtype), offsets.to(self.dtype))


@dataclass(frozen=True)
class Nvfp4:
    """E2M1 values, times an E4M3 block scale, times a global scale (`factor`)."""

    factor: float
    group: ClassVar[int] = NVFP4_GROUP

    @classmethod
    def covering(cls, matrix: Tensor) -> "Nvfp4":
        """Picks a global scale that is a power of two, exact in FP16, with 2x headroom or more."""
        least = 2 * matrix.abs().max() / (E2M1[-1] * E4M3_MAX)
        return cls(float(least.clamp(min=2.0**-24).log2().ceil().exp2()))

    def candidates(self, group: Tensor, is_thorough: bool) -> Candidates:
        largest = group.abs().amax(0) / self.factor
        scales = (largest / E2M1[-1]).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
        # Neighbouring E4M3 values, which put the largest weight between the levels 7 and 3.5.
        steps = torch.arange(*((-2, 7) if is_thorough else (0, 1)), device=group.device)
        bits = (scales.view(torch.uint8) + steps[:, None]).clamp(1, 0x7E).to(torch.uint8)
        return Candidates(bits.view(torch.float8_e4m3fn).float() * self.factor)

    def encode(self, levels: Tensor, chosen: Candidates) -> Weight:
        sizes = torch.bucketize(levels.abs().contiguous(), levels.new_tensor(E2M1), out_int32=True)
        codes = sizes.to(torch.int8) + 8 * (levels < 0).to(torch.int8)
        scales = (chosen.scales / self.factor).to(torch.float8_e4m3fn)
        return Weight(codes, scales, factors=levels.new_full(levels.shape[:1], self.factor))


Grid = Int4 | Int4WithZeroPoint | Nvfp4
