"""AWQ has no tensor for the smoothing, so the module that makes the inputs has to divide by it."""

import torch
from torch import Tensor, nn

from vllm_loop_plugin.kernels.svdquant.reference import Weight
from vllm_loop_plugin.quantizer.feedback import Feedback, damped, round_with_feedback
from vllm_loop_plugin.quantizer.grids import Int4WithZeroPoint
from vllm_loop_plugin.quantizer.smoothing import column_sizes, search_smoothing


def fit_awq(
    matrix: Tensor, hessian: Tensor, producer: nn.Module | None, dtype: torch.dtype
) -> tuple[Weight, Tensor]:
    """The weight, and the smoothing [K] by which the producer's outputs are now divided."""
    hessian, grid = damped(hessian), Int4WithZeroPoint(dtype)
    variances = hessian.diagonal()
    feedback = Feedback.of(hessian, variances * column_sizes(matrix).square(), grid.group)
    smoothing = torch.ones_like(variances)
    if producer is not None:
        smoothing = search_smoothing(matrix, variances, feedback.cost_by_input(), grid.group)
        if isinstance(producer, nn.Linear):
            _divide_rows(producer, smoothing)
        else:
            smoothing = _divide_gains(producer, smoothing, dtype)
    return round_with_feedback(matrix, smoothing, feedback, grid, is_thorough=True), smoothing


def _divide_rows(linear: nn.Linear, smoothing: Tensor) -> None:
    linear.weight.div_(smoothing[:, None])
    if linear.bias is not None:
        linear.bias.div_(smoothing)


def _divide_gains(norm: nn.Module, smoothing: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the smoothing that is left after the norm's weight is rounded to the dtype."""
    weight = norm.get_parameter("weight")
    large = torch.full_like(smoothing, 1e4)  # so that the norm's epsilon does not count
    one = (norm(large) - weight).mean().round()  # some norms scale by 1 + weight
    divided = ((weight + one) / smoothing - one).to(dtype).float()
    is_kept = (divided + one == 0) | (weight + one == 0)
    smoothing = torch.where(is_kept, 1, (weight + one) / (divided + one))
    weight.copy_(torch.where(is_kept, weight, divided))
    return smoothing
