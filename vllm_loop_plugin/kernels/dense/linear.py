"""`torch.library` ops for any number of tokens: `few_tokens`, or else Triton around cuBLAS."""

import triton
from torch import Tensor

from vllm_loop_plugin.kernels.dense import few_tokens, triton_kernels
from vllm_loop_plugin.kernels.fusion import Fusion
from vllm_loop_plugin.kernels.residual.fused import add_and_norm
from vllm_loop_plugin.kernels.residual.reference import Addition
from vllm_loop_plugin.kernels.runtime.ops import custom_op, pdl_options

_GATES_AT_ONCE = 1024


def _scaled_output(x: Tensor, weight: Tensor, scale: float) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@custom_op(fake=_scaled_output)
def scaled_linear(x: Tensor, weight: Tensor, scale: float) -> Tensor:
    if len(x) <= few_tokens.MOST_STAGED_TOKENS:
        return few_tokens.linear(x, weight, Fusion(scale=scale))
    return _scaled_output(x, weight, scale).addmm_(x, weight.T, beta=0, alpha=scale)


def _normed_outputs(
    x: Tensor, residual: Tensor | None, norm: Tensor, eps: float, weight: Tensor, *, gated: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0] // (1 + gated)), x.new_empty(x.shape)


@custom_op(fake=_normed_outputs)
def normed_linear(
    x: Tensor, residual: Tensor | None, norm: Tensor, eps: float, weight: Tensor, *, gated: bool
) -> tuple[Tensor, Tensor]:
    """Also returns `x + residual`, which is left unwritten if there is no residual."""
    if len(x) <= few_tokens.MOST_STAGED_TOKENS:
        total = x.new_empty(x.shape)
        fusion = Fusion(norm=(norm, eps), input_residual=residual, input_sum=total, gated=gated)
        return few_tokens.linear(x, weight, fusion), total
    normed, total = add_and_norm(Addition(x, residual), (norm, eps))
    y = normed @ weight.T
    # An op may not return its input.
    return gate(y) if gated else y, x.new_empty(x.shape) if residual is None else total


def gate(both: Tensor) -> Tensor:
    """SiLU and multiply. Each row of `both` has the gates first, and they are contiguous."""
    y = both.new_empty(len(both), both.shape[1] // 2)
    grid, options = (len(y), triton.cdiv(y.shape[1], _GATES_AT_ONCE)), pdl_options(y.device)
    triton_kernels.gate[grid](both, y, N=y.shape[1], BLOCK=_GATES_AT_ONCE, **options)
    return y
