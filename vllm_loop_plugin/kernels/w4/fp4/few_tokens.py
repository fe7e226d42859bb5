"""Launches `w4/few_tokens.cu` on an FP4 weight."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fusion import NO_FUSION, Fusion, is_gated
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Defines, Program, load
from vllm_loop_plugin.kernels.w4.few_tokens import program
from vllm_loop_plugin.kernels.w4.schedule import (
    Shape,
    choose_schedule,
    shared_bytes_for_one_block_per_sm,
)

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
    schedule = choose_schedule(shape, tokens, card, gated=is_gated(fusion))
    blocks, constants = schedule.blocks(shape), shape.constants() | {"one_factor": one_factor}
    reserved = one_block_per_sm * shared_bytes_for_one_block_per_sm(card, blocks, schedule.split)
    gemm = program(constants, schedule, fusion, card, lambda s: s.shared_bytes(shape), reserved)
    return gemm, blocks


def compile_kernels(
    shape: Shape, fusion: Fusion, device: torch.device, *, one_block_per_sm: bool
) -> None:
    layer = (fusion.defines(), card_of(device))
    load(variant(shape, size, *layer, one_block_per_sm=one_block_per_sm)[0] for size in VARIANTS)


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
