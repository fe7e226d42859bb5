"""The product with a packed weight, as one `torch.library` op that picks a kernel by tokens."""

import functools
import json

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fp4 import few_tokens, reference
from vllm_loop_plugin.kernels.fp4.humming_layout import Packed, layer_config, pack
from vllm_loop_plugin.kernels.ops import custom_op

_HUMMING_MODES = {
    invariant: json.dumps({"gemm_type": "dense", "use_batch_invariant": invariant})
    for invariant in (False, True)
}


def _output(x: Tensor, codes: Tensor, scales: Tensor, factors: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], factors.shape[0])


@custom_op(fake=_output)
def fp4_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor,
    common_factor: Tensor,
    corrections: Tensor,
    locks: Tensor,
    bias: Tensor | None,
    use_few_tokens: bool,
    batch_invariant: bool,
) -> Tensor:
    """[..., K] -> [..., N]. The tensors between `x` and `bias` are a `Packed`."""
    weight = Packed(codes, scales, factors, common_factor, corrections, locks)
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) == 0:
        return _output(x, *weight)
    if not rows.is_contiguous() or rows.data_ptr() % 16:
        rows = rows.clone(memory_format=torch.contiguous_format)
    if use_few_tokens and len(rows) <= few_tokens.VARIANTS[-1]:
        y = few_tokens.multiply(rows, weight, bias)
    else:
        y = _multiply_with_humming(rows, weight, bias, batch_invariant)
    return y.view(*x.shape[:-1], -1)


def _multiply_with_humming(
    x: Tensor, weight: Packed, bias: Tensor | None, batch_invariant: bool
) -> Tensor:
    from humming.ops import humming_gemm

    n = len(weight.factors)
    # Humming writes 8 outputs at a time; the padded weight has rows for them.
    config = layer_config(n + -n % 8, x.shape[1], weight.group, x.dtype, x.device)
    y = humming_gemm(
        layer_config=config.to_str(),
        compute_config=_HUMMING_MODES[batch_invariant],
        inputs=x,
        weight=weight.codes,
        weight_scale=weight.scales,
        weight_scale_2=weight.common_factor,
        locks=weight.locks,
    )[:, :n].contiguous()
    for first, end, ratio in weight.corrections.tolist():
        y[:, int(first) : int(end)] *= ratio
    return y if bias is None else y.add_(bias)


@functools.cache
def few_tokens_fault(group: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why our kernel cannot be used, if this Humming packs weights otherwise or NVRTC fails."""
    generator = torch.Generator(device).manual_seed(0)
    draw = functools.partial(torch.randint, generator=generator, device=device, dtype=torch.uint8)
    scales = draw(116, 127, (320, 256 // group))
    weight = reference.Fp4Weight(draw(256, (320, 128)), scales, scales[:, 0].float() / 2**16)
    x = torch.randn(5, 256, generator=generator, device=device, dtype=dtype)
    try:
        got = few_tokens.multiply(x, pack(weight, dtype), None).float()
    except (ImportError, RuntimeError) as error:
        return str(error)
    expected = reference.linear(x.float(), weight)
    is_right = (got - expected).norm() < 0.01 * expected.norm()
    return None if is_right else "this version of Humming has another layout"
