"""Compiles and launches `many_tokens.cu`."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.schedule import usable_processors
from vllm_loop_plugin.kernels.w4.svdquant import prepare
from vllm_loop_plugin.kernels.w4.svdquant.cuda_source import FOLDER, Card, Program, kernel_of
from vllm_loop_plugin.kernels.w4.svdquant.layout import Layer, Packed

_OUTPUTS, _THREADS = 256, 384  # of a block
_STEP_MICROSECONDS = {64: 0.58, 128: 0.78}  # for 64 inputs, by the tokens of a block


class Tiling(NamedTuple):
    """How the work is divided; `many_tokens.cu` explains the names."""

    tokens: int
    split: int
    stages: int = 8

    def blocks(self, n: int, tokens: int) -> int:
        return math.ceil(n / _OUTPUTS) * math.ceil(tokens / self.tokens) * self.split

    @property
    def shared_bytes(self) -> int:
        return self.stages * (128 * self.tokens + 32 * _OUTPUTS + 1024 + 16)


class Plan(NamedTuple):
    size: int
    tiling: Tiling
    programs: tuple[Program, ...]  # the product's is last


def choose_tiling(layer: Layer, card: Card, size: int) -> Tiling:
    def microseconds(tiling: Tiling) -> float:
        usable = usable_processors(card.processors, tiling.split)
        steps = layer.k / 64 / tiling.split * _STEP_MICROSECONDS[tiling.tokens]
        return math.ceil(tiling.blocks(layer.n, size) / usable) * (steps + 4 + tiling.split / 2)

    tilings = (Tiling(tokens, split) for tokens in _STEP_MICROSECONDS for split in (1, 2, 4, 8))
    return min(tilings, key=microseconds)


@functools.cache
def plan(layer: Layer, card: Card, size: int) -> Plan:
    tiling = choose_tiling(layer, card, size)
    defines = (*tiling._asdict().items(), ("shared_bytes", tiling.shared_bytes))
    sizes = (_THREADS, tiling.shared_bytes)
    product = Program("many_tokens", (FOLDER / "many_tokens.cu",), layer, card, defines, *sizes)
    before = [prepare.program(layer, card, size)] if layer.smooths else []
    return Plan(size, tiling, (*before, product))


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, plan: Plan) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]."""
    program = plan.programs[-1]
    y = x.new_empty(len(x), program.layer.n)
    if program.layer.smooths:
        x = prepare.prepare(x, weight, program.layer, program.card, plan.size)
    blocks = plan.tiling.blocks(program.layer.n, len(x))
    kernel_of(program)(blocks, y, x, *weight[:3], bias, weight.up, *x.shape)
    return y
