"""The search for the factor by which each input's weights are enlarged before rounding."""

import itertools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import in_groups

_INPUT_POWERS, _WEIGHT_POWERS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8), (0.0, 0.25, 0.5, 0.75)
_LIMIT = 32.0  # either way, so that FP16 holds the smoothed inputs and weights
_ROWS_TRIED = 512


def column_sizes(matrix: Tensor) -> Tensor:
    """The root mean square of each column. Even an empty one will carry the others' errors."""
    sizes = torch.linalg.vector_norm(matrix, dim=0) / len(matrix) ** 0.5
    return sizes.clamp(min=0.25 * sizes.mean() + 1e-12)


def search_smoothing(matrix: Tensor, variances: Tensor, costs: Tensor, group: int) -> Tensor:
    """The best of input_size^a / weight_size^b, as [K].

    A group's rounding step follows its largest smoothed weight. An input then adds to the
    loss its cost times the square of that step over its smoothing.
    """
    powers = matrix.new_tensor(list(itertools.product(_INPUT_POWERS, _WEIGHT_POWERS)))
    logs = powers @ torch.stack([variances.log() / 2, -column_sizes(matrix).log()])
    candidates = (logs - logs.mean(1, keepdim=True)).exp().clamp(1 / _LIMIT, _LIMIT)
    sizes = in_groups(matrix[:: -(-len(matrix) // _ROWS_TRIED)].abs(), group)
    steps = [(sizes * each).amax(2).square().sum(0) for each in in_groups(candidates, group)]
    exposures = in_groups(costs[: matrix.shape[1]] / candidates.square(), group).sum(2)
    return candidates[(torch.stack(steps) * exposures).sum(1).argmin()]
