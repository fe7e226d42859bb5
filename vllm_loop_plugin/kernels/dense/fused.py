"""The `torch.library` ops, for BF16 on Hopper and sizes that `few_tokens.fits`. See `reference`."""

import torch
import triton
from torch import Tensor

from vllm_loop_plugin.kernels.dense import few_tokens, triton_kernels
from vllm_loop_plugin.kernels.runtime.ops import custom_op, pdl_options

_GATES_AT_ONCE = 1024


def _scaled_output(x: Tensor, weight: Tensor, scale: float) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@custom_op(fake=_scaled_output)
def scaled_linear(x: Tensor, weight: Tensor, scale: float) -> Tensor:
    y = _scaled_output(x, weight, scale)
    if len(x) > few_tokens.MOST_TOKENS:
        return y.addmm_(x, weight.T, beta=0, alpha=scale)
    few_tokens.multiply(y, x, weight, scale)
    return y


def _normed_outputs(
    x: Tensor, residual: Tensor | None, norm: Tensor, eps: float, weight: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0] // (1 + gated)), x.new_empty(x.shape)


@custom_op(fake=_normed_outputs)
def normed_linear(
    x: Tensor, residual: Tensor | None, norm: Tensor, eps: float, weight: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    y, total = _normed_outputs(x, residual, norm, eps, weight, gated)
    (tokens, k), n, options = x.shape, y.shape[1], pdl_options(x.device)
    if tokens <= few_tokens.MOST_TOKENS:
        few_tokens.multiply(y, x, weight, eps, total, residual, norm)
        return y, total
    normed = torch.empty_like(total)
    triton_kernels.add_and_norm[(tokens,)](
        x, residual, norm, total, normed, x.stride(0), eps,
        K=k, BLOCK=triton.next_power_of_2(k), num_warps=8, **options,
    )  # fmt: skip
    if gated:
        grid = tokens, triton.cdiv(n, _GATES_AT_ONCE)
        triton_kernels.gate[grid](normed @ weight.T, y, N=n, BLOCK=_GATES_AT_ONCE, **options)
    else:
        torch.mm(normed, weight.T, out=y)
    return y, total
