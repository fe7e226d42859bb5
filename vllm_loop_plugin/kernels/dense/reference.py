"""The specification. Sums are in FP32."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def scaled_linear(x: Tensor, weight: Tensor, scale: float) -> Tensor:
    """[tokens, K] -> [tokens, N]."""
    return (scale * x.float() @ weight.float().T).to(x.dtype)


def normed_linear(
    x: Tensor, residual: Tensor | None, norm: Tensor, eps: float, weight: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    """The product of the RMS-normed sum of `x` and `residual`, and that sum.

    If `gated`, the weight's first half are SiLU gates for its second.
    """
    total = x if residual is None else x + residual
    y = torch.rms_norm(total.float(), norm.shape, norm.float(), eps) @ weight.float().T
    if gated:
        gate, up = y.chunk(2, -1)
        y = silu(gate) * up
    return y.to(x.dtype), total
