"""Splits a matrix [N, K] into a 16-bit low-rank correction, `up @ down`, and a 4-bit remainder.

The correction has two jobs. It shrinks the remainder, which makes the rounding steps finer. And
`up` is refitted after rounding, which cancels any error in the row space of `down`, so error
feedback can push its errors there.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight, decode
from vllm_loop_plugin.tools.quantize.rounding.feedback import Feedback, damped, round_with_feedback
from vllm_loop_plugin.tools.quantize.rounding.grids import Grid, Int4, Nvfp4
from vllm_loop_plugin.tools.quantize.rounding.smoothing import column_sizes, search_smoothing

MAX_ROUNDS = 3  # rounds with one candidate scale, before the last round tries them all
_OVERSAMPLING, _POWER_STEPS = 8, 3


def fit_svdquant(
    matrix: Tensor, hessian: Tensor, rank: int, is_fp4: bool, dtype: torch.dtype
) -> Weight:
    hessian = damped(hessian)
    group, used = (Nvfp4 if is_fp4 else Int4).group, min(rank, *matrix.shape)
    down, _ = _best_down(matrix, hessian, used)
    remainder, feedback = _split(matrix, hessian, down, group)
    smoothing = search_smoothing(remainder, hessian.diagonal(), feedback.cost_by_input(), group)
    smoothing = smoothing.to(dtype).float()

    def round_remainder(is_thorough: bool) -> tuple[Weight, Tensor]:
        grid: Grid = Nvfp4.covering(remainder * smoothing) if is_fp4 else Int4(dtype)
        rounded = round_with_feedback(remainder, smoothing, feedback, grid, is_thorough)
        return rounded, matrix - decode(rounded) / smoothing

    least = torch.inf
    for _ in range(MAX_ROUNDS if used else 0):
        better, loss = _best_down(round_remainder(is_thorough=False)[1], hessian, used, down)
        if loss >= least:
            break
        down, least = better, loss
        remainder, feedback = _split(matrix, hessian, down, group)

    rounded, error = round_remainder(is_thorough=True)
    down = _best_down(error, hessian, used, down)[0].to(dtype)
    up = _best_up(error, down.float(), down.float() @ hessian).to(dtype)
    down, up = pad(down, (0, 0, 0, rank - used)), pad(up, (0, rank - used))
    return replace(rounded, smoothing=smoothing.to(dtype), down=down, up=up)


def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q


def _best_down(
    matrix: Tensor, hessian: Tensor, rank: int, guess: Tensor | None = None
) -> tuple[Tensor, float]:
    """Orthonormal rows [rank, K] of the correction with the lowest loss, and that loss.

    This is the truncated SVD of `matrix @ sqrt(hessian)`, by subspace iteration.
    """
    width = min(rank + _OVERSAMPLING, *matrix.shape)
    seeded = torch.Generator().manual_seed(0)
    inputs = torch.randn(matrix.shape[1], width, generator=seeded).to(matrix.device)
    if guess is not None:
        inputs[:, :rank] = guess.T
    weighted = matrix @ hessian
    for _ in range(_POWER_STEPS):
        outputs = _orthonormal(weighted @ _orthonormal(inputs))
        inputs = matrix.T @ outputs
    gains, axes = torch.linalg.eigh(((outputs.T @ weighted) @ inputs).double())
    loss = weighted.mul_(matrix).sum() - gains[width - rank :].sum()
    return _orthonormal(inputs @ axes[:, width - rank :].flip(1).float()).T, float(loss)


def _best_up(matrix: Tensor, down: Tensor, weighted_down: Tensor) -> Tensor:
    """Least squares for `up @ down = matrix` in a metric H, given `down @ H`."""
    gram = weighted_down.double() @ down.T.double()
    return torch.linalg.solve(gram, (weighted_down @ matrix.T).double()).T.float()


def _split(matrix: Tensor, hessian: Tensor, down: Tensor, group: int) -> tuple[Tensor, Feedback]:
    """Returns the smallest remainder for `down`, and the feedback for errors it cannot cancel."""
    variances = hessian.diagonal()
    rough_smoothing_squared = variances.sqrt() / column_sizes(matrix)
    up = _best_up(matrix, down, down * rough_smoothing_squared)
    remainder = matrix.addmm(up, down, alpha=-1)

    weighted = (down @ hessian).double()
    root = torch.linalg.cholesky(weighted @ down.T.double())
    cancelled = torch.linalg.solve_triangular(root, weighted, upper=False).float()
    left = hessian.addmm(cancelled.T, cancelled, alpha=-1)
    left.diagonal().add_(1e-3 * variances)  # the projected Hessian is singular without this
    importance = left.diagonal() * column_sizes(remainder).square()
    return remainder, Feedback.of(left, importance, group)
