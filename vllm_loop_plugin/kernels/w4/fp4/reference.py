"""The plain description of an FP4 weight, and its GEMM in PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.samples import row_step, seeded_bytes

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

    def some_rows(self) -> tuple["Fp4Weight", int]:
        """About 64 evenly spaced rows, and so some of each shard, and the step between them."""
        step = row_step(len(self.codes))
        tensors = (self.codes, self.scales, self.factors)
        return Fp4Weight(*(tensor[::step].contiguous() for tensor in tensors)), step

    def blocks(self) -> Tensor:
        """The codes as [N, K / group, group / 2]."""
        return self.codes.reshape(*self.scales.shape, -1)

    def used_blocks(self) -> Tensor:
        """Which blocks have a code other than zero. The others' scales may be anything."""
        return (self.blocks() & 0x77).amax(2) > 0


def sample_weight(n: int, k: int, group: int, device: torch.device) -> Fp4Weight:
    scales = seeded_bytes(device, 116, 127)(n, k // group)
    factor = 2.0**-13 if group == NVFP4_GROUP else 2.0**-3
    factors = torch.full((n,), factor, dtype=torch.float32, device=device)
    return Fp4Weight(seeded_bytes(device)(n, k // 2), scales, factors)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """Codes times block scales as FP32 [N, K], which is exact."""
    values = torch.tensor(E2M1 + tuple(-value for value in E2M1), device=codes.device)
    pairs = torch.cartesian_prod(values, values).flip(1)  # byte -> (low nibble, high nibble)
    blocks = torch.nn.functional.embedding(codes.int(), pairs).view(*scales.shape, -1)
    return (blocks * scales.view(SCALE_TYPES[blocks.shape[2]]).float()[:, :, None]).flatten(1)


def row_slabs(weight: Fp4Weight) -> list[Fp4Weight]:
    tensors = (t.split(_ROWS_AT_ONCE) for t in (weight.codes, weight.scales, weight.factors))
    return [Fp4Weight(*slab) for slab in zip(*tensors, strict=True)]


def linear(x: Tensor, weight: Fp4Weight, bias: Tensor | None = None) -> Tensor:
    """[..., K] -> [..., N]. The factor and the bias act on the FP32 sum, which is rounded once."""
    sums = [x.float() @ decode(slab.codes, slab.scales).T for slab in row_slabs(weight)]
    y = torch.cat(sums, dim=-1) * weight.factors
    return (y if bias is None else y + bias).to(x.dtype)
