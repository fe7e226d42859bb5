"""Standard NVFP4, which has neither smoothing factors nor a low-rank correction.

Smoothing could be folded into the preceding norm, but the original's LoRA adapters would then no
longer apply.
"""

from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight
from vllm_loop_plugin.tools.quantize.rounding.feedback import Feedback, damped, round_with_feedback
from vllm_loop_plugin.tools.quantize.rounding.grids import Nvfp4
from vllm_loop_plugin.tools.quantize.rounding.smoothing import column_sizes


def fit_nvfp4(matrix: Tensor, hessian: Tensor) -> Weight:
    """All rows get one global scale, as vLLM needs for the parts of a fused layer."""
    hessian, grid = damped(hessian), Nvfp4.covering(matrix)
    importance = hessian.diagonal() * column_sizes(matrix).square()
    feedback, unsmoothed = (
        Feedback.of(hessian, importance, grid.group),
        matrix.new_ones(len(hessian)),
    )
    return round_with_feedback(matrix, unsmoothed, feedback, grid, is_thorough=True)
