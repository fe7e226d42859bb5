"""Launches `w4/few_tokens.cu` on an FP4 weight."""

import functools

from torch import Tensor

from vllm_loop_plugin.kernels.fusion import NO_FUSION, Fusion
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Defines, Program
from vllm_loop_plugin.kernels.w4.few_tokens import program
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed
from vllm_loop_plugin.kernels.w4.schedule import (
    Shape,
    choose_schedule,
    shared_bytes_for_one_block_per_sm,
)

VARIANTS = (8, 16, 32)  # the most tokens that each takes


@functools.cache
def variant(
    shape: Shape, tokens: int, fusion: Defines, card: Card, *, one_block_per_sm: bool
) -> tuple[Program, int]:
    """The program and its number of blocks."""
    schedule = choose_schedule(shape, tokens, card)
    blocks, shared = schedule.blocks(shape), schedule.shared_bytes(shape)
    if one_block_per_sm:
        shared = max(shared, shared_bytes_for_one_block_per_sm(card, blocks, schedule.split))
    return program(shape.constants(), schedule, fusion, card, shared), blocks


def multiply(
    x: Tensor,
    weight: Packed,
    shape: Shape,
    bias: Tensor | None,
    fusion: Fusion = NO_FUSION,
    *,
    one_block_per_sm: bool = False,
) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N], for 1 to 32 tokens."""
    y = x.new_empty(len(x), shape.n // (1 + fusion.gated))
    size = next(most for most in VARIANTS if most >= len(x))
    gemm, blocks = variant(
        shape, size, fusion.defines(), card_of(x.device), one_block_per_sm=one_block_per_sm
    )
    no_svdquant = (None,) * 4
    gemm.launch(blocks, y, x, *weight[:3], bias, len(x), *no_svdquant, fusion.struct())
    return y
