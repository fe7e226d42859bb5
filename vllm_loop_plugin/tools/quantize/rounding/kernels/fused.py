"""The rounding on a GPU. See `reference` for the arguments."""

import torch
import triton
from torch import Tensor

from vllm_loop_plugin.tools.quantize.rounding.kernels import triton_kernels

_LANES_PER_WARP = 32


def round_sequentially(
    levels: Tensor, coeffs: Tensor, costs: Tensor, zero_points: Tensor | None, is_fp4: bool
) -> tuple[Tensor, Tensor]:
    levels, (group, lanes) = levels.contiguous(), levels.shape
    rounded, losses = torch.empty_like(levels), levels.new_empty(lanes)
    triton_kernels.round_sequentially[(triton.cdiv(lanes, _LANES_PER_WARP),)](
        levels, coeffs.contiguous(), costs.contiguous(), zero_points, rounded, losses, lanes,
        GROUP=group, IS_FP4=is_fp4, BLOCK=_LANES_PER_WARP, num_warps=1,
    )  # fmt: skip
    return rounded, losses
