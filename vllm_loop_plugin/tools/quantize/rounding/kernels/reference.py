"""Sequential rounding in plain PyTorch, which is both the specification and the CPU path.

A lane is one output under one candidate scale. A level is a weight in units of that scale.
"""

import torch
from torch import Tensor

FP32_EXPONENT = 0x7F800000
# Adding and subtracting this in FP32 rounds a value to an integer, with ties to even.
ROUNDING_SHIFT = 1.5 * 2**23


def _round_to_e2m1(levels: Tensor, out: Tensor) -> None:
    """E2M1's step is half the largest power of two not above the level, and at least 0.5."""
    powers = (levels.view(torch.int32) & FP32_EXPONENT).view(torch.float32).clamp_(min=1)
    shift = ROUNDING_SHIFT / 2
    torch.add(levels, powers, alpha=shift, out=out).sub_(powers, alpha=shift).clamp_(-6, 6)


def round_sequentially(
    levels: Tensor, coeffs: Tensor, costs: Tensor, zero_points: Tensor | None, is_fp4: bool
) -> tuple[Tensor, Tensor]:
    """Row j is rounded from `levels[j] - coeffs[j, :j] @ rounded[:j]`. All is FP32.

    Args:
        levels: [group, lanes], which may be overwritten.
        coeffs: [group, group].
        costs: [group], the loss of a unit error in each row.
        zero_points: [lanes], for levels of 0..15 minus these. If None, -8..7 or E2M1.

    Returns:
        The rounded levels [group, lanes], and each lane's loss.
    """
    rounded = torch.empty_like(levels)
    earlier = rounded.T
    for j, (row, coeff, out) in enumerate(zip(levels, coeffs, rounded, strict=True)):
        if j:
            row.addmv_(earlier[:, :j], coeff[:j], alpha=-1)
        if is_fp4:
            _round_to_e2m1(row, out)
        elif zero_points is None:
            torch.round(row, out=out).clamp_(-8, 7)
        else:
            torch.round(row, out=out).add_(zero_points).clamp_(0, 15).sub_(zero_points)
    return rounded, costs @ levels.sub_(rounded).square_()
