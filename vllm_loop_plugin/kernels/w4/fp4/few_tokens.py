"""Launches `w4/few_tokens.cu` on an FP4 weight."""

import functools
from collections.abc import Sequence

from torch import Tensor

from vllm_loop_plugin.kernels.fusion import NO_FUSION, Fusion, is_gated
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Defines, Program
from vllm_loop_plugin.kernels.w4.few_tokens import program
from vllm_loop_plugin.kernels.w4.schedule import (
    Schedule,
    choose_schedule,
    choose_schedule_without_clusters,
    shared_bytes_for_one_block_per_sm,
)
from vllm_loop_plugin.kernels.w4.shape import Shape

VARIANTS = (8, 16, 32)  # the most tokens that each takes


@functools.cache
def variant(
    shape: Shape,
    tokens: int,
    fusion: Defines,
    card: Card,
    *,
    one_block_per_sm: bool,
    one_factor: bool = False,
) -> tuple[Program, int]:
    """The program and its number of blocks."""
    shared, gated = functools.partial(Schedule.shared_bytes, shape=shape), is_gated(fusion)
    if card.has("clusters"):
        schedule = choose_schedule(shape, tokens, card, gated=gated)
    else:
        schedule = choose_schedule_without_clusters(shape, tokens, card, shared, gated=gated)
    blocks, is_alone = schedule.blocks(shape), one_block_per_sm and card.has("clusters")
    reserved = is_alone * shared_bytes_for_one_block_per_sm(card, blocks, schedule.split)
    decoder = "Fp4RowsDecoder" if shape.row_major else "Fp4Decoder"
    constants: dict[str, int | str] = {**shape.constants(), "decoder": decoder}
    constants["one_factor"] = one_factor
    return program(constants, schedule, fusion, card, shared, reserved), blocks


def programs(shape: Shape, fusion: Defines, card: Card, *, one_block_per_sm: bool) -> set[Program]:
    return {variant(shape, n, fusion, card, one_block_per_sm=one_block_per_sm)[0] for n in VARIANTS}


def multiply(
    x: Tensor,
    weight: Sequence[Tensor],
    shape: Shape,
    bias: Tensor | None,
    fusion: Fusion = NO_FUSION,
    *,
    one_block_per_sm: bool = False,
) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N], for 1 to 32 tokens.

    `weight` starts as a `Packed` does, but may have one factor for all outputs.
    """
    y = x.new_empty(len(x), shape.n // (1 + fusion.gated))
    size = next(most for most in VARIANTS if most >= len(x))
    options = {"one_block_per_sm": one_block_per_sm, "one_factor": weight[2].numel() < shape.n}
    gemm, blocks = variant(shape, size, fusion.defines(), card_of(x.device), **options)
    no_svdquant = (None,) * 4
    gemm.launch(blocks, y, x, *weight[:3], bias, len(x), *no_svdquant, fusion.struct())
    return y
