"""Searches for the per-channel smoothing factors that scale the weights before rounding."""

import itertools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import in_groups

_INPUT_POWERS, _WEIGHT_POWERS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8), (0.0, 0.25, 0.5, 0.75)
_LIMIT = 32.0  # factors stay within [1/32, 32], so that smoothed values fit FP16
_ROWS_TRIED = 512


def column_sizes(matrix: Tensor) -> Tensor:
    """Each column's RMS, with a floor: even a zero column receives the errors of the others."""
    sizes = torch.linalg.vector_norm(matrix, dim=0) / len(matrix) ** 0.5
    return sizes.clamp(min=0.25 * sizes.mean() + 1e-12)


def search_smoothing(matrix: Tensor, variances: Tensor, costs: Tensor, group: int) -> Tensor:
    """Returns the best factors [K] of the form input_rms^a / weight_rms^b.

    A group's rounding step is proportional to its largest smoothed weight. Each input then adds
    cost * (step / smoothing)^2 to the estimated loss.
    """
    powers = matrix.new_tensor(list(itertools.product(_INPUT_POWERS, _WEIGHT_POWERS)))
    logs = powers @ torch.stack([variances.log() / 2, -column_sizes(matrix).log()])
    candidates = (logs - logs.mean(1, keepdim=True)).exp().clamp(1 / _LIMIT, _LIMIT)
    sizes = in_groups(matrix[:: -(-len(matrix) // _ROWS_TRIED)].abs(), group)
    steps = [(sizes * each).amax(2).square().sum(0) for each in in_groups(candidates, group)]
    sensitivities = in_groups(costs[: matrix.shape[1]] / candidates.square(), group).sum(2)
    return candidates[(torch.stack(steps) * sensitivities).sum(1).argmin()]
