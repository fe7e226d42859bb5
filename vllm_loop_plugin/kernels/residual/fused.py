"""Launches the kernel that `reference.add_and_norm` specifies."""

import triton
from torch import Tensor

from vllm_loop_plugin.kernels.fusion import Norm
from vllm_loop_plugin.kernels.residual import triton_kernels
from vllm_loop_plugin.kernels.residual.reference import Addition
from vllm_loop_plugin.kernels.runtime.ops import pdl_options


def add_and_norm(
    addition: Addition, norm: Norm | None, *, starts_next: bool = False
) -> tuple[Tensor, Tensor]:
    """The residual is contiguous. `starts_next` starts the next kernel before this one waits."""
    branch, residual, *own_norms = addition
    adds = any(part is not None for part in addition[1:])
    total = branch.new_empty(branch.shape) if adds else branch
    normed = total if norm is None else branch.new_empty(branch.shape)
    if normed is branch:
        return branch, branch
    tokens, size = branch.shape
    norms = (value for each in (*own_norms, norm) for value in each or (None, 0.0))
    triton_kernels.add_and_norm[(tokens,)](
        branch, branch.stride(0), residual, *norms, total if adds else None, normed,
        K=size, BLOCK=triton.next_power_of_2(size), STARTS_NEXT=starts_next,
        num_warps=8, **pdl_options(branch.device),
    )  # fmt: skip
    return normed, total
