"""The cases on which an FP4 linear layer's kernels are checked. See `runtime/self_check.py`."""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.samples import sample_inputs
from vllm_loop_plugin.kernels.runtime.self_check import Case, stateless_case
from vllm_loop_plugin.kernels.w4.fp4 import humming, reference
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed, packed_shape
from vllm_loop_plugin.kernels.w4.fp4.linear import FEWEST_FOR_SCRATCH, fp4_linear
from vllm_loop_plugin.kernels.w4.fp4.reference import Fp4Weight
from vllm_loop_plugin.kernels.w4.fp8 import reference as fp8_reference

FEW_TOKENS = (1, 8, 16, 32)
FP8_TOKENS = (FEWEST_FOR_SCRATCH, 2048)

Multiply = Callable[[Tensor], Tensor]


def cases(
    weight: Fp4Weight,
    dtype: torch.dtype,
    sizes: Iterable[int],
    ours: Multiply,
    rival: Multiply,
    *,
    fp8: bool = False,
) -> Iterator[Case]:
    rows, step = weight.some_rows()
    expected = functools.partial((fp8_reference if fp8 else reference).linear, weight=rows)
    for tokens in sizes:
        x = sample_inputs(tokens, weight.shape[1], dtype, weight.codes.device)
        yield stateless_case(x, ours, rival, expected, step)


def against_humming(
    weight: Fp4Weight,
    packed: Packed,
    dtype: torch.dtype,
    sizes: Iterable[int],
    exponents: Tensor | None = None,
    *,
    one_block_per_sm: bool = False,
) -> Iterator[Case]:
    """With `exponents`, the plugin multiplies in FP8, and Humming still in 16 bits."""
    shape = packed_shape(*weight.shape, weight.group, dtype, weight.codes.device)

    def ours(x: Tensor) -> Tensor:
        return fp4_linear(x, *packed, None, exponents, one_block_per_sm=one_block_per_sm)

    rival = functools.partial(humming.multiply, weight=packed, shape=shape)
    return cases(weight, dtype, sizes, ours, rival, fp8=exponents is not None)
