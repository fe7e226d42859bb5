"""Tiles and launches `many_tokens.cu`."""

import functools
import itertools
import math

from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.w4.schedule import usable_sms
from vllm_loop_plugin.kernels.w4.svdquant import prepare
from vllm_loop_plugin.kernels.w4.svdquant.layout import LayerSpec, Packed
from vllm_loop_plugin.kernels.w4.svdquant.prepare import KernelPlan

_OUTPUTS, _THREADS, _STAGES = 256, 384, 8  # of a block
_STEP_MICROSECONDS = {64: 0.58, 128: 0.78}  # for 64 inputs, by the tokens of a block


@functools.cache
def plan(layer: LayerSpec, card: Card, size: int) -> KernelPlan:
    """Picks the tokens of a block, and the blocks of a cluster, by their estimated time."""
    columns = math.ceil(layer.n / _OUTPUTS)

    def microseconds(tiling: tuple[int, int]) -> float:
        tokens, split = tiling
        waves = math.ceil(columns * math.ceil(size / tokens) * split / usable_sms(card, split))
        return waves * (layer.k / 64 / split * _STEP_MICROSECONDS[tokens] + 4 + split / 2)

    tokens, split = min(itertools.product(_STEP_MICROSECONDS, (1, 2, 4, 8)), key=microseconds)
    shared = _STAGES * (128 * tokens + 32 * _OUTPUTS + 1024 + 16)
    own = defines(tokens=tokens, split=split, stages=_STAGES, shared_bytes=shared)
    source, macros = "kernels/w4/svdquant/many_tokens.cu", defines(**layer.constants()) + own
    program = Program(source, "many_tokens", card, macros, _THREADS, shared)
    before = prepare.plan(layer, card, size) if layer.smooths else None
    return KernelPlan(layer, program, tokens, columns * split, before)


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, plan: KernelPlan) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]."""
    y, x = x.new_empty(len(x), plan.layer.n), prepare.run(x, weight, plan.prepare)
    plan.launch(len(x), y, x, *weight[:3], bias, weight.up, *x.shape)
    return y
