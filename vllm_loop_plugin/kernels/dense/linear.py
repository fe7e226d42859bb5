"""`torch.library` ops for any number of tokens: `few_tokens`, or else Triton around cuBLAS."""

import triton
from torch import Tensor

from vllm_loop_plugin.kernels.dense import few_tokens, triton_kernels
from vllm_loop_plugin.kernels.fusion import Fusion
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
    (tokens, k), total, options = x.shape, x.new_empty(x.shape), pdl_options(x.device)
    if tokens <= few_tokens.MOST_STAGED_TOKENS:
        fusion = Fusion(norm=(norm, eps), input_residual=residual, input_sum=total, gated=gated)
        return few_tokens.linear(x, weight, fusion), total
    normed = x.new_empty(x.shape)
    triton_kernels.add_and_norm[(tokens,)](
        x, residual, norm, total, normed, x.stride(0), eps,
        K=k, BLOCK=triton.next_power_of_2(k), num_warps=8, **options,
    )  # fmt: skip
    if not gated:
        return normed @ weight.T, total
    y = x.new_empty(tokens, len(weight) // 2)
    grid = tokens, triton.cdiv(y.shape[1], _GATES_AT_ONCE)
    triton_kernels.gate[grid](normed @ weight.T, y, N=y.shape[1], BLOCK=_GATES_AT_ONCE, **options)
    return y, total
