"""Schedules and launches `streaming.cu`, for weights too large for `few_tokens.cu`'s registers."""

import functools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fusion import NO_FUSION, Fusion, is_gated
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.ops import aligned
from vllm_loop_plugin.kernels.runtime.program import Defines, Program, defines, load

VARIANTS = (8, 16)  # the most tokens that each takes
_WARPS = 8
_MOST_TILES = 6  # registers limit a block's sums
_STAGES = 6  # within half of an SM's shared memory


def fits(weight: Tensor) -> bool:
    (rows, k), is_16_bit = weight.shape, weight.dtype in (torch.bfloat16, torch.float16)
    return is_16_bit and weight.is_contiguous() and rows % 16 == 0 and k % 8 == 0


@functools.cache
def variant(
    rows: int, k: int, dtype: torch.dtype, tokens: int, fusion: Defines, card: Card
) -> tuple[Program, int]:
    """The program and its number of blocks: two for each SM, or else many small ones."""
    all_tiles = rows // 16
    in_one_wave = -(-all_tiles // (2 * card.sms))
    tiles, shared = in_one_wave if in_one_wave <= _MOST_TILES else 4, _WARPS * _STAGES * 16 * 128
    layer = defines(n=rows // (1 + is_gated(fusion)), k=k, bf16=dtype == torch.bfloat16)
    macros = layer + defines(tokens=tokens, tiles=tiles, stages=_STAGES) + fusion
    source = "kernels/dense/streaming.cu"
    program = Program(source, "dense_streaming", card, macros, 32 * _WARPS, shared)
    return program, -(-all_tiles // tiles)


def compile_kernels(weight: Tensor, fusion: Fusion) -> None:
    layer, card = (*weight.shape, weight.dtype), card_of(weight.device)
    load(variant(*layer, size, fusion.defines(), card)[0] for size in VARIANTS)


def linear(x: Tensor, weight: Tensor, fusion: Fusion = NO_FUSION) -> Tensor:
    """[tokens, K] -> [tokens, N], for 1 to 16 tokens."""
    y = x.new_empty(len(x), len(weight) // (1 + fusion.gated))
    size = next(most for most in VARIANTS if most >= len(x))
    gemm, blocks = variant(*weight.shape, x.dtype, size, fusion.defines(), card_of(x.device))
    gemm.launch(blocks, y, aligned(x), weight, len(x), fusion.struct())
    return y
