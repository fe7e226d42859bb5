"""The one module that knows how Humming stores an FP4 weight. All GPU kernels read that copy.

With N padded to 256 and K to 128:

    codes   int32 [K / 16, N / 64, lane 32, word 4]. Nibble p + 4 * b of a word is the code of
            output 16 * word + 8 * (p // 2) + lane // 4 and input 8 * (p % 2) + 2 * (lane % 4) + b
            of its 64 x 16 tile.
    scales  uint8 [K / group, N / 64, 64]. Byte 8 * i + j is the scale of output 8 * j + i.

From Blackwell on, Humming may keep that code in nibble 2 * p + b instead: the native order.
"""

import functools
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import card_of
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP, SCALE_TYPES, Fp4Weight
from vllm_loop_plugin.kernels.w4.shape import PAD_K, PAD_N, Shape

# The E8M0 bytes that the kernels' 16-bit arithmetic holds exactly.
E8M0_WINDOW = {torch.bfloat16: (3, 127), torch.float16: (113, 142)}


class ScalesOutOfRangeError(ValueError):
    """An MXFP4 weight's scales span more than the dtype can."""


class Packed(NamedTuple):
    """All values are tensors, so that none is built into a compiled graph."""

    codes: Tensor
    scales: Tensor
    factors: Tensor  # FP32 [N], for kernels that scale each output
    factor_runs: Tensor  # the same on the CPU, as (first output, end, factor)
    common_factor: Tensor  # FP32 [1], the one factor that Humming applies to its FP32 sums
    locks: Tensor  # Humming's counters

    @property
    def group(self) -> int:
        return 16 * self.codes.shape[0] // self.scales.shape[0]


@functools.cache
def layer_config(
    n: int, k: int, group: int, dtype: torch.dtype, device: torch.device, experts: int = 0
) -> Any:
    """Humming's description of a layer."""
    from humming import dtypes
    from humming.schema import HummingWeightSchema
    from humming.transform import prepare_layer_config

    schema = HummingWeightSchema(
        b_dtype=dtypes.float4e2m1,
        bs_dtype=dtypes.float8e4m3 if group == NVFP4_GROUP else dtypes.float8e8m0,
        weight_scale_group_size=group,
        weight_scale_2_type="tensor",
    )
    padding = {"pad_n_to_multiple": PAD_N, "pad_k_to_multiple": PAD_K}
    return prepare_layer_config(
        n, k, schema, num_experts=experts, torch_dtype=dtype, device=device, **padding
    )


@functools.cache
def packed_shape(n: int, k: int, group: int, dtype: torch.dtype, device: torch.device) -> Shape:
    may_be_native = card_of(device).has("fp4")
    is_native = may_be_native and layer_config(256, 256, group, dtype, device).use_native_dequant
    return Shape(n, k, group, dtype, native_order=is_native)


def pack(weight: Fp4Weight, dtype: torch.dtype, shards: int = 1) -> Packed:
    """`factor_runs` is padded to `shards` rows: a compiled graph is reused for other weights."""
    weight = with_plain_scales(weight, dtype)
    values, lengths = (t.tolist() for t in weight.factors.unique_consecutive(return_counts=True))
    runs = zip(pairwise(accumulate(lengths, initial=0)), values, strict=True)
    rows = [(*ends, value) for ends, value in runs] + [(0, 0, 0.0)] * (shards - len(values))
    factor_runs = torch.tensor(rows, dtype=torch.float64, device="cpu")
    common_factor = weight.factors.new_tensor([smallest_factor(values)])
    codes, scales = repack(weight.codes, weight.scales, common_factor, dtype)
    return Packed(
        codes, scales, weight.factors, factor_runs, common_factor, new_locks(codes.device)
    )


def repack(
    codes: Tensor, scales: Tensor, factor: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The codes and plain scales of one weight, or of a stack of experts, in Humming's layout."""
    from humming.transform import transform_humming_tensors

    *experts, n, half_k = codes.shape
    group = 2 * half_k // scales.shape[-1]
    tensors = transform_humming_tensors(
        layer_config(n, 2 * half_k, group, dtype, codes.device, *experts),
        {
            "weight": codes.contiguous().view(torch.int32),
            "weight_scale": scales.view(SCALE_TYPES[group]),
            "weight_scale_2": factor,
        },
    )
    return tensors["weight"], tensors["weight_scale"]


def new_locks(device: torch.device) -> Tensor:
    return torch.zeros(8 * card_of(device).sms, dtype=torch.int32, device=device)


def with_plain_scales(weight: Fp4Weight, dtype: torch.dtype) -> Fp4Weight:
    """The same values, with scales that the kernels decode exactly."""
    if weight.group == NVFP4_GROUP:
        return _with_positive_scales(weight)
    return _with_scales_in_window(weight, dtype)


def smallest_factor(factors: Iterable[float]) -> float:
    """`Packed.common_factor`. With any larger one, some outputs could overflow FP16."""
    return min(filter(None, factors), default=1.0)


def _with_positive_scales(weight: Fp4Weight) -> Fp4Weight:
    """The same values, with signs in the codes. A block of zeros has zero codes and scale."""
    signs, scales = weight.scales >> 7, weight.scales & 0x7F
    codes = (weight.blocks() ^ (signs * 0x88)[:, :, None]).mul_((scales != 0)[:, :, None])
    return Fp4Weight(codes.flatten(1), scales * weight.used_blocks(), weight.factors)


def _with_scales_in_window(weight: Fp4Weight, dtype: torch.dtype) -> Fp4Weight:
    """The same values, with a power of two moved from the scales to the factors."""
    lowest, highest = E8M0_WINDOW[dtype]
    used = weight.scales[weight.used_blocks()]
    smallest, largest = map(int, used.aminmax()) if len(used) else (highest, highest)
    if largest - smallest > highest - lowest:
        raise ScalesOutOfRangeError(
            f"its scales span 2^{smallest - 127} to 2^{largest - 127}, too much for {dtype}"
        )
    shift = max(largest - highest, min(smallest - lowest, 0))
    scales = (weight.scales.short() - shift).clamp(lowest, highest).to(torch.uint8)
    return Fp4Weight(weight.codes, scales, weight.factors * 2.0**shift)
