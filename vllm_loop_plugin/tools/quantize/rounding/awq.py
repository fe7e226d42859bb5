"""AWQ: INT4 with zero points, in a layer that divides its inputs by per-channel smoothing factors.

The factors are stored with the layer, and not folded into the preceding norm. Every module then
gets the same inputs as in the original model, so the original's LoRA adapters still apply.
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
