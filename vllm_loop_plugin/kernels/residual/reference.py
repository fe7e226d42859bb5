"""The specification of `fused.add_and_norm`. Each step rounds to the inputs' dtype."""

from typing import NamedTuple

from torch import Tensor

from vllm_loop_plugin.kernels.fusion import Norm, rms_norm


class Addition(NamedTuple):
    """sum_norm(branch_norm(branch) + residual). Any part but the branch may be missing."""

    branch: Tensor  # [tokens, hidden]
    residual: Tensor | None = None
    branch_norm: Norm | None = None
    sum_norm: Norm | None = None


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else rms_norm(x, *norm).to(x.dtype)


def add_and_norm(addition: Addition, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """Returns the addition's result after `norm`, and before it."""
    total = _normed(addition.branch, addition.branch_norm)
    if addition.residual is not None:
        total = total + addition.residual
    total = _normed(total, addition.sum_norm)
    return _normed(total, norm), total
