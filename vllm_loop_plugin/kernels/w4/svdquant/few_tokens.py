"""`fp4/few_tokens.cu` with `few_tokens.cuh` and `branch.cuh`: a whole layer in one launch."""

import functools
from typing import NamedTuple

from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.few_tokens import SOURCE
from vllm_loop_plugin.kernels.w4.fp4.schedule import Schedule, choose_schedule, spread
from vllm_loop_plugin.kernels.w4.svdquant import prepare
from vllm_loop_plugin.kernels.w4.svdquant.cuda_source import (
    FOLDER,
    Card,
    Program,
    kernel_of,
    shape_of,
)
from vllm_loop_plugin.kernels.w4.svdquant.layout import MOST_PRODUCERS, MOST_TOKENS, Layer, Packed

_SMALL_SHARED_MEMORY = 98 * 1024  # of consumer cards, less the kernel's own variables


class Plan(NamedTuple):
    tokens: int  # the most of one launch
    blocks: int
    programs: tuple[Program, ...]  # the product's is last


def _shared_bytes(layer: Layer, schedule: Schedule) -> int:
    warps = schedule.warps_n * schedule.warps_k
    smoothing = layer.smooths * schedule.stages * warps * schedule.depth * 32
    projections = warps * schedule.tokens * 36 * 4
    return max(schedule.shared_bytes(shape_of(layer)) + smoothing, projections)


def _schedule_for_hopper(layer: Layer, card: Card, tokens: int) -> Schedule:
    """FP4's, but where that leaves a part of the SMs idle, twice as many blocks."""
    best = choose_schedule(shape_of(layer), tokens, card.processors)
    is_one_wave = best.split == 1 and best.blocks(shape_of(layer)) <= card.processors
    if is_one_wave and tokens <= 16 and best.warps_n == 4:
        return Schedule(tokens, warps_n=2, warps_k=4, split=1)
    if is_one_wave and tokens == 8 and best.warps_n == 1 and layer.k >= 1024:
        return best._replace(split=2)
    return best


def _schedule_for_others(layer: Layer, card: Card, tokens: int) -> Schedule:
    shapes = [(1, 8), (1, 4)] if layer.n <= 128 * card.processors else [(2, 4)]
    candidates = (Schedule(tokens, *warps, 1, stages=n) for warps in shapes for n in (3, 2))
    return next(each for each in candidates if _shared_bytes(layer, each) <= _SMALL_SHARED_MEMORY)


@functools.cache
def plan(layer: Layer, card: Card, size: int) -> Plan:
    choose = _schedule_for_hopper if card.is_hopper else _schedule_for_others
    schedule = choose(layer, card, min(size, MOST_TOKENS))
    threads, shared_bytes = 32 * schedule.warps_n * schedule.warps_k, _shared_bytes(layer, schedule)
    blocks, producers = schedule.blocks(shape_of(layer)), 0
    if layer.rank and not layer.rounds:  # they come in whole clusters
        has_room = blocks + MOST_PRODUCERS <= card.processors
        producers = max(MOST_PRODUCERS if has_room else MOST_PRODUCERS // 2, schedule.split)
    if card.is_hopper and (layer.spreads or layer.rounds):  # rounding, they start beside `prepare`
        shared_bytes = spread(shared_bytes, producers + blocks, schedule.split, card.processors)
    slices = prepare.slices_for(layer, MOST_TOKENS) if layer.rounds else max(producers, 1)
    defines = schedule._asdict() | {
        "svdquant": True,
        "smooths": layer.smooths and not layer.rounds,
        "row": layer.k + layer.rounds * slices * layer.rank,
        "slices": slices,
        "producers": producers,
        "resident": 2 if schedule.tokens * threads <= 16 * 256 else 1,
    }
    parts = (FOLDER / "few_tokens.cuh", FOLDER / "branch.cuh", SOURCE)
    sizes = (threads, shared_bytes)
    product = Program("fp4_few_tokens", parts, layer, card, tuple(defines.items()), *sizes)
    before = [prepare.program(layer, card, MOST_TOKENS)] if layer.rounds else []
    return Plan(schedule.tokens, producers + blocks, (*before, product))


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, plan: Plan) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]."""
    program = plan.programs[-1]
    y, kernel = x.new_empty(len(x), program.layer.n), kernel_of(program)
    if program.layer.rounds:
        x = prepare.prepare(x, weight, program.layer, program.card, MOST_TOKENS)
    for first in range(0, len(x), plan.tokens):
        rows = (y[first:], x[first:]) if first else (y, x)
        kernel(plan.blocks, *rows, *weight[:3], bias, *weight[4:], min(len(x) - first, plan.tokens))
    return y
