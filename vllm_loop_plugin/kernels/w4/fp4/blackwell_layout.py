"""How vLLM stores an FP4 weight for FP4 tensor cores. The few-token kernel can read that copy too.

codes   uint8 [N, K / 2], as in a checkpoint
scales  uint8 [N / 128, K / group / 4, 32, 4, 4]. Byte [a, b, i, j, g] is the scale of output
        128 * a + 32 * j + i, and of group 4 * b + g.
"""

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.humming_layout import E8M0_WINDOW
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP, Fp4Weight


def swizzled(scales: Tensor) -> Tensor:
    n, groups = scales.shape
    return scales.view(n // 128, 4, 32, groups // 4, 4).transpose(1, 3).contiguous()


def why_unreadable(weight: Fp4Weight, dtype: torch.dtype) -> str | None:
    """An NVFP4 weight must also have passed through `humming_layout.with_plain_scales`."""
    if any(size % 128 for size in weight.shape):
        return "they need W4A4 layers whose sizes are multiples of 128"
    smallest, largest = map(int, weight.scales.aminmax())
    lowest, highest = E8M0_WINDOW[torch.bfloat16]
    is_plain = dtype == torch.bfloat16 and lowest <= smallest and largest <= highest
    if weight.group != NVFP4_GROUP and not is_plain:
        return "they need MXFP4's W4A4 layers in BF16, with scales from 2^-124 to 1"
    return None


def holds(codes: Tensor, scales: Tensor, weight: Fp4Weight) -> bool:
    """Whether the tensors that one of vLLM's kernels has made of a weight are in this layout."""
    pairs = ((codes, weight.codes), (scales, swizzled(weight.scales)))
    return all(
        got.is_contiguous() and got.view(torch.uint8).flatten().equal(expected.flatten())
        for got, expected in pairs
    )
