"""The plain description of an FP4 weight, and its GEMM in PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NVFP4_GROUP, MXFP4_GROUP = 16, 32
SCALE_TYPES = {NVFP4_GROUP: torch.float8_e4m3fn, MXFP4_GROUP: torch.float8_e8m0fnu}
_ROWS_AT_ONCE = 4096  # bounds the memory of decoded weights


@dataclass(frozen=True)
class Fp4Weight:
    """W[n, k] = E2M1(code[n, k]) * scale[n, k // group] * factor[n], whatever format it had."""

    codes: Tensor  # uint8 [N, K / 2], the even input in the low nibble
    scales: Tensor  # uint8 [N, K / group]: E4M3 bits for groups of 16, E8M0 for 32
    factors: Tensor  # FP32 [N]

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.shape[1]


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """Codes times block scales as FP32 [N, K], which is exact."""
    values = torch.tensor(E2M1 + tuple(-value for value in E2M1), device=codes.device)
    pairs = torch.cartesian_prod(values, values).flip(1)  # byte -> (low nibble, high nibble)
    blocks = torch.nn.functional.embedding(codes.int(), pairs).view(*scales.shape, -1)
    return (blocks * scales.view(SCALE_TYPES[blocks.shape[2]]).float()[:, :, None]).flatten(1)


def linear(x: Tensor, weight: Fp4Weight, bias: Tensor | None = None) -> Tensor:
    """[..., K] -> [..., N]. The factor and the bias act on the FP32 sum, which is rounded once."""
    slabs = zip(weight.codes.split(_ROWS_AT_ONCE), weight.scales.split(_ROWS_AT_ONCE), strict=True)
    sums = torch.cat([x.float() @ decode(codes, scales).T for codes, scales in slabs], dim=-1)
    y = sums * weight.factors
    return (y if bias is None else y + bias).to(x.dtype)
