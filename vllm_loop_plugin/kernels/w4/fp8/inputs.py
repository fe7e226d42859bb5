"""Launches `inputs.cu`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.w4.fp8.reference import E4M3


class Rounded(NamedTuple):
    values: Tensor  # E4M3 [tokens, K], with each 16 in the order of the decoded weights
    scales: Tensor  # FP32 [tokens, 1]


@functools.cache
def program(k: int, dtype: torch.dtype, card: Card) -> Program:
    threads = min(32 * -(-k // 512), 256 if k <= 16384 else 1024)
    macros = defines(k=k, threads=threads, bf16=dtype == torch.bfloat16)
    return Program("kernels/w4/fp8/inputs.cu", "fp8_inputs", card, macros, threads)


def round_inputs(x: Tensor, *, pairs: Tensor | None = None, top_k: int = 1) -> Rounded:
    """`x` is contiguous. With `pairs`, row i comes from token `pairs[i] // top_k`, if it exists."""
    rows, k = len(x if pairs is None else pairs), x.shape[1]
    rounded = Rounded(x.new_empty(rows, k, dtype=E4M3), x.new_empty(rows, 1, dtype=torch.float32))
    kernel = program(k, x.dtype, card_of(x.device))
    kernel.launch(rows, *rounded, x, pairs, len(x) * top_k, top_k)
    return rounded
