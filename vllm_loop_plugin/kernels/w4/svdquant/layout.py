"""The one copy of a weight that all GPU kernels read. N is padded to 128, K to 64, the rank to 16.

Codes and E4M3 scales are in the order of `fp4.humming_layout`, which suits `mma` and `wgmma`.
Integer codes are stored as 0 to 15. Their 16-bit scales are [K / 64, plane 2, N / 64, 8, 4], where
[plane, :, i, j] belongs to output 32 * plane + 8 * j + i; offsets are two more planes.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.w4.fp4.humming_layout import with_plain_scales
from vllm_loop_plugin.kernels.w4.fp4.reference import Fp4Weight
from vllm_loop_plugin.kernels.w4.shape import Shape
from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight, from_nibbles, to_nibbles

MOST_PRODUCERS, MOST_TOKENS = 8, 32  # that the mailbox has room for
_MAILBOX_HEADER_WORDS = 16


class Codes(Enum):
    SIGNED = auto()
    WITH_OFFSETS = auto()
    FP4 = auto()


class Packed(NamedTuple):
    codes: Tensor  # int32 [K / 16, N / 64, 32, 4]
    scales: Tensor
    factors: Tensor | None = None  # FP32 [N], with FP4 codes
    smoothing: Tensor | None = None  # [K]
    reciprocals: Tensor | None = None  # of the smoothing, times the boosts of decoders/integer.cuh
    down: Tensor | None = None  # [rank, K]
    up: Tensor | None = None  # [N, rank]
    mailbox: Tensor | None = None  # int64; see low_rank.cuh


class LayerSpec(NamedTuple):
    """What a kernel is compiled for."""

    n: int
    k: int  # padded, as the rank is
    rank: int
    codes: Codes
    smooths: bool
    dtype: torch.dtype
    rounds: bool = False  # whether activations are rounded to 4 bits
    is_unsigned: bool = False
    one_block_per_sm: bool = False

    @property
    def padded_n(self) -> int:
        return self.n + -self.n % 128

    @property
    def shape(self) -> Shape:
        return Shape(self.n, self.k, 32 if self.codes is Codes.SIGNED else 16, self.dtype)

    def constants(self) -> dict[str, int]:
        own = {"padded_n": self.padded_n, "rank": self.rank, "integer": self.codes is not Codes.FP4}
        return self.shape.constants() | own


def spec_of_packed(weight: Packed, n: int, dtype: torch.dtype, **options: bool) -> LayerSpec:
    integers = Codes.WITH_OFFSETS if weight.scales.shape[1] == 4 else Codes.SIGNED
    codes = integers if weight.factors is None else Codes.FP4
    k, rank = 16 * weight.codes.shape[0], 0 if weight.down is None else weight.down.shape[0]
    return LayerSpec(n, k, rank, codes, weight.smoothing is not None, dtype, **options)


def spec_of(weight: Weight, dtype: torch.dtype, **options: bool) -> LayerSpec:
    """What `spec_of_packed` will return once the weight is packed."""
    (n, k), rank = weight.codes.shape, weight.rank
    integers = Codes.SIGNED if weight.offsets is None else Codes.WITH_OFFSETS
    codes, smooths = Codes.FP4 if weight.is_fp4 else integers, weight.smoothing is not None
    sizes = (n, k + -k % 64, rank + -rank % 16)
    return LayerSpec(*sizes, codes, smooths, dtype, is_unsigned=weight.is_unsigned, **options)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


def pack(weight: Weight, dtype: torch.dtype) -> Packed:
    """The bias is left out."""
    (true_n, true_k), layer = weight.codes.shape, spec_of(weight, dtype)
    n, k, rank = layer.padded_n, layer.k, layer.rank
    codes, factors = _padded(weight.codes, n, k), None
    if weight.is_fp4:
        ones = codes.new_ones(true_n, dtype=torch.float32)
        factors = pad(ones if weight.factors is None else weight.factors, (0, n - true_n))
        bits = _padded(weight.scales.view(torch.uint8), n, k // 16)
        plain = with_plain_scales(Fp4Weight(to_nibbles(codes), bits, factors), dtype)
        codes = from_nibbles(plain.codes, is_signed=False)
        scales = plain.scales.view(-1, 8, 8, k // 16).permute(3, 0, 2, 1).contiguous()
    else:
        codes = codes + 8 if weight.offsets is None else codes
        given = [weight.scales] if weight.offsets is None else [weight.scales, weight.offsets]
        scales = torch.stack([_padded(each.to(dtype), n, k // 64) for each in given])
        scales = scales.view(len(given), n // 64, 2, 4, 8, k // 64).permute(5, 0, 2, 1, 4, 3)
        scales = scales.flatten(1, 2).contiguous()
    tiles = codes.view(n // 64, 4, 2, 8, k // 16, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
    words = to_nibbles(tiles.reshape(k // 16, n // 64, 32, 32)).view(torch.int32)

    smoothing = reciprocals = down = up = mailbox = None
    if weight.smoothing is not None:  # padded inputs stay zero even when they are shifted
        smoothing = pad(weight.smoothing.to(dtype), (0, k - true_k), value=math.inf)
        reciprocals = smoothing.reciprocal()
        if not weight.is_fp4 and dtype == torch.bfloat16:
            reciprocals.view(-1, 2, 8).mul_(reciprocals.new_tensor([[2.0**64], [2.0**60]]))
    if rank and weight.down is not None and weight.up is not None:
        down, up = _padded(weight.down.to(dtype), rank, k), _padded(weight.up.to(dtype), n, rank)
        messages = MOST_PRODUCERS * MOST_TOKENS * rank // 2
        mailbox = codes.new_zeros(_MAILBOX_HEADER_WORDS + messages, dtype=torch.int64)
    return Packed(words, scales, factors, smoothing, reciprocals, down, up, mailbox)
