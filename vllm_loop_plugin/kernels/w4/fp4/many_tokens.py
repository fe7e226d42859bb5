"""For thousands of tokens: decode the weight into a scratch buffer, and let cuBLAS multiply."""

import functools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed
from vllm_loop_plugin.kernels.w4.shape import Shape

SCRATCH_BYTES = 256 << 20  # a larger weight is decoded in parts
_WARPS = 2  # a padded row has an even number of 64-input squares


def prefers_cublas(shape: Shape, tokens: int) -> bool:
    """cuBLAS is about a sixth faster than Humming, which also pads a thin layer to 256 outputs.

    In FP16, cuBLAS's partial sums could overflow before the global scale is applied.
    """
    return shape.dtype == torch.bfloat16 and (tokens >= 2048 or shape.n <= 128)


@functools.cache
def decoder(shape: Shape, card: Card) -> Program:
    macros = defines(**shape.constants(), warps=_WARPS)
    return Program("kernels/w4/fp4/many_tokens.cu", "fp4_decode", card, macros, 32 * _WARPS)


def multiply(x: Tensor, weight: Packed, shape: Shape) -> Tensor:
    """[tokens, K] -> [tokens, N]."""
    decode, y = decoder(shape, card_of(x.device)), x.new_empty(len(x), shape.n)
    most_rows = max(SCRATCH_BYTES // (2 * shape.padded_k) // 256, 1) * 256
    scratch = x.new_empty(min(shape.n + -shape.n % 64, most_rows), shape.padded_k)
    runs = weight.factor_runs.tolist()
    for first in range(0, shape.n, most_rows):
        end = min(first + most_rows, shape.n)
        squares = -(-(end - first) // 64) * (shape.padded_k // 64)
        decode.launch(squares // _WARPS, scratch, weight.codes, weight.scales, first)
        for run_start, run_end, factor in runs:
            low, high = max(int(run_start), first), min(int(run_end), end)
            if low < high:  # `alpha` acts on the FP32 sums
                rows = scratch[low - first : high - first, : shape.k]
                y[:, low:high].addmm_(x, rows.T, beta=0, alpha=factor)
    return y
