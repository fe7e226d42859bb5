"""AWQ: int4 with zero points, on inputs that the layer itself divides by a smoothing.

The smoothing is stored, not folded into the norm before the layer. Every module then sees the
inputs that it saw in the original model, so the original's LoRA adapters fit.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight
from vllm_loop_plugin.tools.quantize.rounding.feedback import Feedback, damped, round_with_feedback
from vllm_loop_plugin.tools.quantize.rounding.grids import Int4WithZeroPoint
from vllm_loop_plugin.tools.quantize.rounding.smoothing import column_sizes, search_smoothing


def fit_awq(matrix: Tensor, hessian: Tensor, dtype: torch.dtype) -> Weight:
    hessian, grid = damped(hessian), Int4WithZeroPoint(dtype)
    variances = hessian.diagonal()
    feedback = Feedback.of(hessian, variances * column_sizes(matrix).square(), grid.group)
    smoothing = search_smoothing(matrix, variances, feedback.cost_by_input(), grid.group).to(dtype)
    rounded = round_with_feedback(matrix, smoothing.float(), feedback, grid, is_thorough=True)
    return replace(rounded, smoothing=smoothing)
