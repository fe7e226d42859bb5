"""Rounding with error feedback: each input's error is passed on to the inputs not yet rounded.

The loss of an error E [N, K] is trace(E H E^T), where the Hessian H [K, K] is the mean of
x x^T over the layer's inputs. With H = M diag(d) M^T, and M unit upper triangular, column j is
rounded from w_j + sum over i < j of (w_i - q_i) M[i, j], and adds d_j times its squared
rounding error to the loss. This gives GPTQ's result from one Cholesky factorization.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight
from vllm_loop_plugin.tools.quantize.rounding.grids import Candidates, Grid, Nvfp4
from vllm_loop_plugin.tools.quantize.rounding.kernels import reference

_BLOCK = 256  # this many columns receive the errors of all earlier blocks in one GEMM
# Relative to the median. A few massive activations would otherwise use up FP32's precision.
_MAX_VARIANCE = 1e4


def damped(hessian: Tensor) -> Tensor:
    """Regularizes the Hessian: calibration is noisy, and a channel quiet in it may not stay so."""
    variances = hessian.diagonal()
    typical = variances.where(variances > 0, torch.nan).nanmedian().nan_to_num(1.0)
    shrink = (_MAX_VARIANCE * typical / variances).clamp(max=1).sqrt()
    hessian = (hessian * shrink).mul_(shrink[:, None])
    hessian.diagonal().mul_(1.1).add_(0.2 * typical)
    return hessian.div_(hessian.diagonal().mean())


@dataclass(frozen=True)
class Feedback:
    """The factors of a Hessian, padded to whole groups, in the order of rounding."""

    order: Tensor  # the input that is rounded at each step; a group's inputs stay together
    coeffs: Tensor  # M
    costs: Tensor  # d

    @classmethod
    def of(cls, hessian: Tensor, importance: Tensor, group: int) -> "Feedback":
        """Rounds important inputs first, while many others can still absorb their errors."""
        padding = -len(hessian) % group
        by_group = pad(importance, (0, padding)).view(-1, group)
        inputs = torch.arange(by_group.numel(), device=hessian.device).view_as(by_group)
        inputs = inputs.gather(1, by_group.argsort(dim=1, descending=True, stable=True))
        order = inputs[by_group.amax(1).argsort(descending=True, stable=True)].flatten()

        backwards = order.flip(0)
        hessian = pad(hessian, (0, padding, 0, padding))[backwards[:, None], backwards]
        hessian.diagonal().add_(backwards >= len(importance))
        root = _cholesky(hessian).flip(0, 1)
        pivots = root.diagonal().clone()
        return cls(order, root.div_(pivots), pivots.square())

    def cost_by_input(self) -> Tensor:
        return self.costs[self.order.argsort()]


def _cholesky(hessian: Tensor) -> Tensor:
    """Adds damping as needed, since nearly collinear inputs can make FP32 Cholesky fail."""
    for more in (1e-3, 1e-2, 1e-1, 1.0):
        root, failure = torch.linalg.cholesky_ex(hessian)
        if not failure:
            return root
        hessian.diagonal().add_(more * hessian.diagonal().abs().mean())
    return torch.linalg.cholesky(hessian)


def round_with_feedback(
    matrix: Tensor, smoothing: Tensor, feedback: Feedback, grid: Grid, is_thorough: bool
) -> Weight:
    """Codes and scales for `matrix * smoothing`. The feedback is that of the unsmoothed inputs."""
    order, num_inputs = feedback.order, matrix.shape[1]
    smoothing = pad(smoothing, (0, len(order) - num_inputs), value=1.0)[order]
    coeffs = (feedback.coeffs * smoothing).div_(smoothing[:, None])
    costs = feedback.costs / smoothing.square()
    # [K, N]. Once a group is rounded, its rows hold the rounding errors instead of the weights.
    columns = pad(matrix.T, (0, 0, 0, len(order) - num_inputs))[order].contiguous()
    columns *= smoothing[:, None]
    levels, choices = torch.empty_like(columns), []
    for first in range(0, len(order), _BLOCK):
        carried = coeffs[:first, first : first + _BLOCK].T @ columns[:first]
        for offset in range(0, len(carried), grid.group):
            start = first + offset
            own, upto = slice(start, start + grid.group), slice(first, start + grid.group)
            targets = carried[offset : offset + grid.group].addmm(
                coeffs[upto, own].T, columns[upto]
            )
            inner = coeffs[own, own].T.contiguous()
            levels[own], chosen = _round_group(targets, inner, costs[own], grid, is_thorough)
            columns[own] -= levels[own] * chosen.scales
            choices.append(chosen)

    by_group = order[:: grid.group].argsort()
    parts = (part for part in zip(*choices, strict=True) if part[0] is not None)
    chosen = Candidates(*(torch.stack(part)[by_group].T for part in parts))
    return grid.encode(levels[order.argsort()[:num_inputs]].T, chosen)


def _round_group(
    targets: Tensor, coeffs: Tensor, costs: Tensor, grid: Grid, is_thorough: bool
) -> tuple[Tensor, Candidates]:
    """Rounds a group with every candidate scale at once, and keeps the best for each output.

    Column j is rounded from `targets[j] - coeffs[j, :j] @ rounded[:j]`.
    """
    corrected = torch.linalg.solve_triangular(coeffs, targets, upper=False)
    scales, zero_points = grid.candidates(corrected, is_thorough)
    zero_points = None if zero_points is None else zero_points.flatten()
    levels = (targets[:, None] / scales).flatten(1)  # [group, candidates * N]
    is_fp4 = isinstance(grid, Nvfp4)
    rounded, losses = _kernel(levels.device)(levels, coeffs, costs, zero_points, is_fp4)
    losses = losses.view_as(scales) * scales.square()
    outputs = torch.arange(targets.shape[1], device=targets.device)
    best = losses.min(0).indices * len(outputs) + outputs
    chosen = Candidates(scales.flatten()[best], None if zero_points is None else zero_points[best])
    return rounded[:, best], chosen


def _kernel(device: torch.device) -> Callable[..., tuple[Tensor, Tensor]]:
    if device.type == "cpu":
        return reference.round_sequentially
    # Imported here because a CPU build of vLLM has no Triton.
    from vllm_loop_plugin.tools.quantize.rounding.kernels import fused

    return fused.round_sequentially
