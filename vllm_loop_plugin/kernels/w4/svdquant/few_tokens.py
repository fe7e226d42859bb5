"""Launches `w4/few_tokens.cu` on an SVDQuant or AWQ weight: a whole layer in one kernel."""

import functools

from torch import Tensor

from vllm_loop_plugin.kernels.fusion import NO_FUSION, Fusion, is_gated
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Defines
from vllm_loop_plugin.kernels.w4.few_tokens import program
from vllm_loop_plugin.kernels.w4.schedule import (
    Schedule,
    choose_schedule,
    choose_schedule_without_clusters,
    shared_bytes_for_one_block_per_sm,
)
from vllm_loop_plugin.kernels.w4.svdquant import prepare
from vllm_loop_plugin.kernels.w4.svdquant.layout import (
    MOST_PRODUCERS,
    MOST_TOKENS,
    Codes,
    LayerSpec,
    Packed,
)
from vllm_loop_plugin.kernels.w4.svdquant.prepare import KernelPlan

_PLAIN = NO_FUSION.defines()


def _shared_bytes(layer: LayerSpec, schedule: Schedule) -> int:
    warps = schedule.warps_n * schedule.warps_k
    smoothing = layer.smooths * schedule.stages * warps * schedule.depth * 32
    projections = warps * schedule.tokens * 36 * 4
    return max(schedule.shared_bytes(layer.shape) + smoothing, projections)


def _schedule_with_clusters(layer: LayerSpec, card: Card, tokens: int, gated: bool) -> Schedule:
    """The FP4 schedule, but with twice as many blocks where that one leaves SMs idle."""
    best = choose_schedule(layer.shape, tokens, card, gated=gated)
    is_one_wave = best.split == 1 and best.blocks(layer.shape) <= card.sms
    if is_one_wave and tokens <= 16 and best.warps_n == 4:
        return Schedule(tokens, warps_n=2, warps_k=4, split=1)
    if is_one_wave and tokens == 8 and best.warps_n == 1 and layer.k >= 1024:
        return best._replace(split=2)
    if tokens == 32 and best.warps_n == 6 and layer.codes is not Codes.FP4:
        return Schedule(tokens, warps_n=2, warps_k=2, split=1, stages=2)  # 12 warps would spill
    return best


@functools.cache
def plan(layer: LayerSpec, card: Card, size: int, fusion: Defines = _PLAIN) -> KernelPlan:
    tokens, gated = min(size, MOST_TOKENS), is_gated(fusion)
    shared = functools.partial(_shared_bytes, layer)
    if card.has("clusters"):
        schedule = _schedule_with_clusters(layer, card, tokens, gated)
    else:
        schedule = choose_schedule_without_clusters(layer.shape, tokens, card, shared, gated=gated)
    blocks, reserved, producers = schedule.blocks(layer.shape), 0, 0
    if layer.rank and not layer.rounds:  # producers come in whole clusters
        has_room = blocks + MOST_PRODUCERS <= card.sms
        producers = max(MOST_PRODUCERS if has_room else MOST_PRODUCERS // 2, schedule.split)
    blocks += producers
    is_alone = layer.one_block_per_sm or layer.rounds  # `prepare` occupies SMs too
    if card.has("clusters") and is_alone:
        reserved = shared_bytes_for_one_block_per_sm(card, blocks, schedule.split)
    before = prepare.plan(layer, card, MOST_TOKENS) if layer.rounds else None
    slices = before.blocks if before else max(producers, 1)
    warps = schedule.warps_n * schedule.warps_k
    constants: dict[str, int | str] = {
        **layer.constants(),
        "decoder": "Fp4Decoder" if layer.codes is Codes.FP4 else "IntegerDecoder",
        "early_factors": True,
        "smooths": layer.smooths and not layer.rounds,
        "row": layer.k + layer.rounds * slices * layer.rank,
        "slices": slices,
        "producers": producers,
        # Blocks for each SM. Two large ones would spill registers.
        "resident": 2 if tokens * warps <= 128 and not (gated and warps > 8) else 1,
    }
    gemm = program(constants, schedule, fusion, card, shared, reserved)
    return KernelPlan(layer, gemm, schedule.tokens, blocks, before)


def multiply(
    x: Tensor, weight: Packed, bias: Tensor | None, plan: KernelPlan, fusion: Fusion = NO_FUSION
) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]. `plan` must have been made for the same fusion."""
    if fusion is not NO_FUSION and (len(x) > plan.tokens or (plan.prepare and fusion.norm)):
        raise ValueError(f"Fuse at most {plan.tokens} tokens, and no norm with 4-bit activations.")
    y = x.new_empty(len(x), plan.layer.n // (1 + fusion.gated))
    x = prepare.run(x, weight, plan.prepare)
    for first in range(0, len(x), plan.tokens):
        rows, count = (y[first:], x[first:]) if first else (y, x), min(len(x) - first, plan.tokens)
        plan.program.launch(
            plan.blocks, *rows, *weight[:3], bias, count, *weight[4:], fusion.struct()
        )
    return y
