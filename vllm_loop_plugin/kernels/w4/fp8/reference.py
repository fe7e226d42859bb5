"""How an 8-bit product rounds its operands, in PyTorch."""

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.ops import custom_op
from vllm_loop_plugin.kernels.w4.fp4 import reference as fp4
from vllm_loop_plugin.kernels.w4.fp4.reference import SCALE_TYPES, Fp4Weight, decode, row_slabs

E4M3 = torch.float8_e4m3fn
# With at most this many tokens, reading and decoding the weights takes longer than the products.
MOST_UNROUNDED_TOKENS = 64
_LARGEST, _SMALLEST_PEAK = 448.0, 2.0**-100


def round_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., K] as E4M3, and each token's FP32 scale, which takes its largest input to 448."""
    peaks = x.float().abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_PEAK)
    return (x * (torch.full_like(peaks, _LARGEST) / peaks)).to(E4M3), peaks / _LARGEST


def row_exponents(weight: Fp4Weight) -> Tensor:
    """int8 [N]: the power of two of each row's largest block scale."""
    scales = weight.scales.view(SCALE_TYPES[weight.group]).float().abs()
    largest = scales.where(weight.used_blocks(), 0).amax(1)
    exponents = largest.where(largest > 0, scales.amax(1)).frexp().exponent - 1
    return exponents.clamp(min=-125).to(torch.int8)


def round_weight(weight: Fp4Weight) -> tuple[Tensor, Tensor]:
    """[N, K] as E4M3, and each row's FP32 scale: a power of two, times the row's factor.

    A row's largest block scale becomes 2 to 4. An MXFP4 block is then exact, unless its scale is
    over 512 times smaller. NVFP4 has up to six significant bits, of which E4M3 keeps four.
    """
    units = torch.exp2(row_exponents(weight) - 1.0)
    return (decode(weight.codes, weight.scales) / units[:, None]).to(E4M3), units * weight.factors


def linear(x: Tensor, weight: Fp4Weight, bias: Tensor | None = None) -> Tensor:
    """[..., K] -> [..., N]. The scales and the bias act on the FP32 sum, which is rounded once."""
    inputs, token_scales = round_inputs(x)
    slabs = map(round_weight, row_slabs(weight))
    y = torch.cat([inputs.float() @ rows.float().T * scales for rows, scales in slabs], dim=-1)
    return (y * token_scales + (0 if bias is None else bias)).to(x.dtype)


@custom_op(fake=lambda x, codes, *_: x.new_empty(*x.shape[:-1], len(codes)))
def rounding_large_steps(
    x: Tensor, codes: Tensor, scales: Tensor, factors: Tensor, bias: Tensor | None
) -> Tensor:
    """What the reference back end runs. It is an op, since one compiled graph serves all sizes."""
    is_large = x.shape[:-1].numel() > MOST_UNROUNDED_TOKENS
    return (linear if is_large else fp4.linear)(x, Fp4Weight(codes, scales, factors), bias)
