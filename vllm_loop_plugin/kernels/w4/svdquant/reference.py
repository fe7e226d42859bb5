"""The plain description of an SVDQuant or AWQ weight, and its GEMM in PyTorch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.w4.fp4.reference import E2M1, NVFP4_GROUP

INT4_GROUP = 64
UNSIGNED_SHIFT = 0.171875  # lifts every output of a GELU above zero
E4M3_MAX = 448.0
BY_OUTPUT = ("codes", "scales", "offsets", "factors", "up", "bias")  # with a row for each output


@dataclass(frozen=True)
class Weight:
    """y = A((x + shift) / smoothing) @ Wq^T + x @ down^T @ up^T + bias, where A may round, and

    Wq[n, k] = (value(code[n, k]) * scale[n, k // group] + offset[n, k // group]) * factor[n].

    The last group may be short. Tensors with no dtype below are BF16 or FP16.
    """

    codes: Tensor  # int8 [N, K]: -8 to 7; 0 to 15 with offsets; E2M1's bits with E4M3 scales
    scales: Tensor  # [N, groups]: 16-bit for groups of 64, E4M3 for groups of 16
    offsets: Tensor | None = None  # [N, groups]
    factors: Tensor | None = None  # FP32 [N]
    smoothing: Tensor | None = None  # [K]
    down: Tensor | None = None  # [rank, K]
    up: Tensor | None = None  # [N, rank]
    bias: Tensor | None = None  # [N]
    is_unsigned: bool = False  # whether inputs are shifted, which the bias then cancels

    @property
    def is_fp4(self) -> bool:
        return self.scales.dtype == torch.float8_e4m3fn

    @property
    def group(self) -> int:
        return NVFP4_GROUP if self.is_fp4 else INT4_GROUP

    @property
    def rank(self) -> int:
        return 0 if self.down is None else self.down.shape[0]

    def rows(self, outputs: slice) -> "Weight":
        own = {name: t[outputs] for name in BY_OUTPUT if (t := getattr(self, name)) is not None}
        return replace(self, **own)


def to_nibbles(codes: Tensor) -> Tensor:
    """[..., 2 * B] -> uint8 [..., B], the even code in the low nibble."""
    bits = codes.view(torch.uint8)
    return bits[..., ::2] & 15 | bits[..., 1::2] << 4


def from_nibbles(pairs: Tensor, is_signed: bool) -> Tensor:
    """Bytes [..., B] -> int8 [..., 2 * B]."""
    pairs = pairs.view(torch.int8)
    codes = torch.stack([pairs << 4, pairs], dim=-1).flatten(-2) >> 4
    return codes if is_signed else codes & 15


def in_groups(values: Tensor, group: int) -> Tensor:
    """[..., K] -> [..., groups, group], padded with zeros."""
    return pad(values, (0, -values.shape[-1] % group)).unflatten(-1, (-1, group))


def decode(weight: Weight) -> Tensor:
    """Wq as FP32 [N, K]."""
    codes = in_groups(weight.codes, weight.group)
    if weight.is_fp4:
        codes = torch.tensor(E2M1 + tuple(-v for v in E2M1), device=codes.device)[codes.int()]
    values = codes * weight.scales.float()[:, :, None]
    if weight.offsets is not None:
        values += weight.offsets[:, :, None]
    values = values.flatten(1)[:, : weight.codes.shape[1]]
    return values if weight.factors is None else values * weight.factors[:, None]


def dequantize(weight: Weight) -> Tensor:
    """The one FP32 [N, K] matrix that is equivalent to the layer with 16-bit activations."""
    matrix = decode(weight) if weight.smoothing is None else decode(weight) / weight.smoothing
    if weight.down is None or weight.up is None:
        return matrix
    return matrix.addmm(weight.up.float(), weight.down.float())


def round_to_e2m1(values: Tensor) -> Tensor:
    """The nearest value, with ties to the even code."""
    sizes = values.abs()
    steps = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((values / steps).round() * steps).clamp(-6, 6)


def round_activations(z: Tensor, is_fp4: bool, is_unsigned: bool) -> Tensor:
    """Nunchaku's A(z), as FP32. Codes come from the unrounded scale."""
    groups = in_groups(z.float(), NVFP4_GROUP if is_fp4 else INT4_GROUP)
    lowest, highest = (-6, 6) if is_fp4 else (0, 15) if is_unsigned else (-8, 7)
    scales = groups.abs().amax(-1, keepdim=True) * (1 / highest)
    scales = scales.clamp(max=E4M3_MAX) if is_fp4 else scales
    ratios = torch.where(groups == 0, 0, groups * scales.reciprocal())
    codes = round_to_e2m1(ratios) if is_fp4 else ratios.round().clamp(lowest, highest)
    rounded = codes * scales.to(torch.float8_e4m3fn if is_fp4 else z.dtype).float()
    return rounded.flatten(-2)[..., : z.shape[-1]]


def linear(x: Tensor, weight: Weight, activation_bits: int = 16) -> Tensor:
    """[..., K] -> [..., N], summed in FP32. A weight with offsets never rounds its inputs."""
    rounds = activation_bits == 4 and weight.offsets is None
    z = x if rounds else x.float()
    if weight.is_unsigned:
        z = z + UNSIGNED_SHIFT
    if weight.smoothing is not None:
        z = (z.float() / weight.smoothing).to(z.dtype)
    if rounds:
        z = round_activations(z, weight.is_fp4, weight.is_unsigned)
    y = z @ decode(weight).T
    if weight.down is not None and weight.up is not None:
        y = y + x.float() @ weight.down.float().T @ weight.up.float().T
    return (y if weight.bias is None else y + weight.bias).to(x.dtype)
