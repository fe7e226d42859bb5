"""For many tokens: round the weight into a scratch buffer, and let PyTorch's FP8 GEMM multiply."""

import functools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed
from vllm_loop_plugin.kernels.w4.fp4.many_tokens import SCRATCH_BYTES
from vllm_loop_plugin.kernels.w4.fp8.inputs import Rounded
from vllm_loop_plugin.kernels.w4.shape import Shape


@functools.cache
def decoder(shape: Shape, card: Card) -> Program:
    return Program(
        "kernels/w4/fp8/weights.cu", "fp8_weights", card, defines(**shape.constants()), 32
    )


def multiply(x: Rounded, weight: Packed, exponents: Tensor, shape: Shape) -> Tensor:
    """[tokens, K] -> [tokens, N]."""
    decode, padded_n = decoder(shape, card_of(exponents.device)), shape.n + -shape.n % 64
    most_rows = max(SCRATCH_BYTES // shape.k // 256, 1) * 256
    scratch = x.values.new_empty(min(padded_n, most_rows), shape.k)
    scales, parts = x.scales.new_empty(1, len(scratch)), []
    for first in range(0, padded_n, most_rows):
        rows = min(most_rows, padded_n - first)
        blocks = rows // 64 * (shape.padded_k // 128)
        decode.launch(blocks, scratch, scales, *weight[:3], exponents, first)
        operands = (x.values, scratch[:rows].T, x.scales, scales[0, :rows][None])
        parts.append(torch._scaled_mm(*operands, out_dtype=shape.dtype, use_fast_accum=True))
    y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    return y[:, : shape.n].contiguous()
