"""The cases on which the SVDQuant and AWQ kernels are checked. See `runtime/self_check.py`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.samples import row_step, sample_inputs
from vllm_loop_plugin.kernels.runtime.self_check import Case, stateless_case
from vllm_loop_plugin.kernels.w4.svdquant import layout, reference
from vllm_loop_plugin.kernels.w4.svdquant.linear import svdquant_linear

TOKENS = (1, 8, 16, 32, 256)


def cases(
    weight: reference.Weight,
    dtype: torch.dtype,
    rival: Callable[[Tensor], object] | None = None,
    *,
    rounds: bool = False,
    one_block_per_sm: bool = False,
) -> Iterator[Case]:
    (n, k), packed = weight.codes.shape, layout.pack(weight, dtype)
    step = row_step(n)
    rows = weight.rows(slice(None, None, step))

    def ours(x: Tensor) -> Tensor:
        options: dict[str, Any] = {"rounds": rounds, "is_unsigned": weight.is_unsigned}
        return svdquant_linear(
            x, n, *packed, weight.bias, one_block_per_sm=one_block_per_sm, **options
        )

    expected = functools.partial(reference.linear, weight=rows, activation_bits=4 if rounds else 16)
    for tokens in TOKENS:
        x = sample_inputs(tokens, k, dtype, weight.codes.device)
        yield stateless_case(x, ours, rival, expected, step)
