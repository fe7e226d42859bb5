"""The GEMM with a packed FP4 weight: one `torch.library` op that picks a kernel by token count."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.base.contracts import agrees
from vllm_loop_plugin.kernels.fusion import NO_FUSION
from vllm_loop_plugin.kernels.runtime.card import card_of
from vllm_loop_plugin.kernels.runtime.ops import aligned, custom_op
from vllm_loop_plugin.kernels.runtime.program import load
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens, many_tokens, reference
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import (
    Packed,
    layer_config,
    pack,
    smallest_factor,
)
from vllm_loop_plugin.kernels.w4.schedule import Shape

_HUMMING_MODES = {
    invariant: json.dumps({"gemm_type": "dense", "use_batch_invariant": invariant})
    for invariant in (False, True)
}


def _output(
    x: Tensor, codes: Tensor, scales: Tensor, factors: Tensor, *_: Any, **__: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], factors.shape[0])


@custom_op(fake=_output)
def fp4_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor,
    factor_runs: Tensor,
    common_factor: Tensor,
    locks: Tensor,
    bias: Tensor | None,
    *,
    use_own_kernels: bool = True,
    batch_invariant: bool = False,
    one_block_per_sm: bool = False,
) -> Tensor:
    """[..., K] -> [..., N]. The tensors between `x` and `bias` are a `Packed`.

    `bias` must be a stored weight: it may be read before the previous kernel has ended.
    """
    weight = Packed(codes, scales, factors, factor_runs, common_factor, locks)
    rows = aligned(x.reshape(-1, x.shape[-1]))
    if len(rows) == 0:
        return _output(x, *weight)
    shape = Shape(len(factors), rows.shape[1], weight.group, x.dtype)
    if use_own_kernels and len(rows) <= few_tokens.VARIANTS[-1]:
        y = few_tokens.multiply(rows, weight, shape, bias, one_block_per_sm=one_block_per_sm)
        bias = None
    elif use_own_kernels and many_tokens.prefers_cublas(shape, len(rows)):
        y = many_tokens.multiply(rows, weight, shape)
    else:
        y = _multiply_with_humming(rows, weight, shape, batch_invariant=batch_invariant)
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)


def _multiply_with_humming(
    x: Tensor, weight: Packed, shape: Shape, *, batch_invariant: bool
) -> Tensor:
    from humming.ops import humming_gemm

    # Humming writes 8 outputs at a time; the padded weight has rows for them.
    config = layer_config(*shape._replace(n=shape.n + -shape.n % 8), x.device)
    y = humming_gemm(
        layer_config=config.to_str(),
        compute_config=_HUMMING_MODES[batch_invariant],
        inputs=x,
        weight=weight.codes,
        weight_scale=weight.scales,
        weight_scale_2=weight.common_factor,
        locks=weight.locks,
    )[:, : shape.n].contiguous()
    runs = weight.factor_runs.tolist()
    common = smallest_factor(factor for *_, factor in runs)
    for first, end, factor in runs:
        if first < end and factor != common:
            y[:, int(first) : int(end)] *= factor / common
    return y


def prepare_humming(weight: Packed, shape: Shape, *, batch_invariant: bool) -> None:
    """Humming compiles for all sizes at its first call, which vLLM's warm-up may never make."""
    x = weight.codes.new_zeros(64, shape.k, dtype=shape.dtype)
    _multiply_with_humming(x, weight, shape, batch_invariant=batch_invariant)


def prepare_own_kernels(
    shape: Shape, device: torch.device, *, one_block_per_sm: bool
) -> str | None:
    """Compiles the plugin's kernels for a layer, or says why they cannot be used."""
    if fault := find_fault(shape.group, shape.dtype, device):
        return fault
    few_tokens.compile_kernels(shape, NO_FUSION, device, one_block_per_sm=one_block_per_sm)
    load([many_tokens.decoder(shape, card_of(device))])
    return None


@functools.cache
def find_fault(group: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Runs a small GEMM: Humming may have changed its layout, and NVRTC may be missing."""
    shape, generator = Shape(320, 256, group, dtype), torch.Generator(device).manual_seed(0)
    draw = functools.partial(torch.randint, generator=generator, device=device, dtype=torch.uint8)
    scales = draw(116, 127, (shape.n, shape.k // group))
    codes, factors = draw(256, (shape.n, shape.k // 2)), scales[:, 0].float() / 2**16
    weight = reference.Fp4Weight(codes, scales, factors)
    x = torch.randn(5, shape.k, generator=generator, device=device, dtype=dtype)
    try:
        got = few_tokens.multiply(x, pack(weight, dtype), shape, None)
    except (ImportError, RuntimeError) as error:
        return str(error)
    is_right = agrees(got, reference.linear(x.float(), weight), 0.01)
    return None if is_right else "this version of Humming has another layout"
