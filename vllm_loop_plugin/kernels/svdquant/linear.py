"""The product with a packed weight, as one `torch.library` op that picks a kernel by tokens."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.ops import custom_op
from vllm_loop_plugin.kernels.svdquant import few_tokens, tiled
from vllm_loop_plugin.kernels.svdquant.layout import Layer, Packed, describe

_MOST_FEW_TOKENS = 64
_MOST_TILED_TOKENS = 512
_INVARIANT_SIZE = 512


def _output(x: Tensor, n: int, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


@functools.cache
def _tiling(layer: Layer, size: int, device: torch.device) -> tiled.Tiling:
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return tiled.choose_tiling(layer, size, processors)


@custom_op(fake=_output)
def svdquant_linear(
    x: Tensor,
    n: int,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor | None,
    smoothing: Tensor | None,
    reciprocals: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    mailbox: Tensor | None,
    bias: Tensor | None,
    rounds: bool,
    is_unsigned: bool,
    use_few_tokens: bool,
    batch_invariant: bool,
) -> Tensor:
    """[..., K] -> [..., N]. The tensors between `n` and `bias` are a `Packed`.

    Only inputs that it `rounds` to 4 bits can be shifted; otherwise put the shift in the bias.
    """
    weight = Packed(codes, scales, factors, smoothing, reciprocals, down, up, mailbox)
    layer, rows = describe(weight, n, x.dtype, rounds, is_unsigned), x.reshape(-1, x.shape[-1])
    if len(rows) == 0:
        return _output(x, n)
    if rows.shape[1] < layer.k:
        rows = pad(rows, (0, layer.k - rows.shape[1]))
    if not rows.is_contiguous() or rows.data_ptr() % 16:
        rows = rows.clone(memory_format=torch.contiguous_format)
    size = _INVARIANT_SIZE if batch_invariant else tiled.size_for(len(rows))
    if use_few_tokens and size <= _MOST_FEW_TOKENS:
        y = few_tokens.multiply(rows, weight, layer, bias)
    elif size <= _MOST_TILED_TOKENS:
        tiling = _tiling(layer, size, x.device)
        if batch_invariant:  # FP32 parts for thousands of tokens would be large
            tiling = tiling._replace(split=1)
        y = tiled.multiply(rows, weight, layer, bias, size, tiling)
    else:
        y = tiled.multiply_densely(rows, weight, layer, bias, size)
    return y.view(*x.shape[:-1], n)


_compiled: set[tuple[object, ...]] = set()


def compile_kernels(
    weight: Packed, layer: Layer, has_bias: bool, use_few_tokens: bool, batch_invariant: bool
) -> str | None:
    """Runs each kernel once, so that none is compiled while serving.

    Says why `few_tokens` cannot be used, if it was asked for.
    """
    device, fault = weight.codes.device, None
    try:
        if use_few_tokens:
            few_tokens.variants_for(layer, device)
    except (ImportError, RuntimeError) as error:  # NVRTC may be missing
        use_few_tokens, fault = False, str(error)
    flags = (layer.rounds, layer.is_unsigned, use_few_tokens, batch_invariant)
    if (key := (layer, has_bias, flags, device)) not in _compiled:
        _compiled.add(key)
        x = torch.zeros(tiled.SIZES[-1], layer.k, dtype=layer.dtype, device=device)
        for tokens in tiled.SIZES:
            for bias in (None, x.new_zeros(layer.n))[: 1 + has_bias]:
                svdquant_linear(x[:tokens], layer.n, *weight, bias, *flags)
    return fault
