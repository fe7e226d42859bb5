"""Launches `prepare.cu`, which runs before a GEMM that cannot prepare its own inputs."""

import math
from typing import NamedTuple

from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.w4.svdquant.layout import LayerSpec, Packed

_WARPS = 8


class KernelPlan(NamedTuple):
    """How one of this folder's kernels runs a layer. Each module here has a `plan` function."""

    layer: LayerSpec
    program: Program
    tokens: int  # of a tile
    blocks: int  # for each tile of tokens
    prepare: "KernelPlan | None" = None

    def programs(self) -> list[Program]:
        return [self.prepare.program, self.program] if self.prepare else [self.program]

    def launch(self, tokens: int, *arguments: Tensor | int | None) -> None:
        self.program.launch(math.ceil(tokens / self.tokens) * self.blocks, *arguments)


def plan(layer: LayerSpec, card: Card, size: int) -> KernelPlan:
    """`size` bounds the tokens. Few tokens fill the GPU only if their inputs are cut in slices."""
    tokens = 8 if size <= 128 else 16 if size <= 512 else 32
    most_slices = 16 if size <= 32 else 8 if size <= 256 else 4 if size <= 2048 else 2
    macros = defines(**layer._replace(n=1).constants(), tokens=tokens, warps=_WARPS)  # for any N
    macros += defines(rounds=layer.rounds, unsigned=layer.is_unsigned)
    program = Program("kernels/w4/svdquant/prepare.cu", "prepare", card, macros, 32 * _WARPS)
    return KernelPlan(layer, program, tokens, min(math.ceil(layer.k / (64 * _WARPS)), most_slices))


def run(x: Tensor, weight: Packed, plan: KernelPlan | None) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, K + slices * rank]. With no plan, it returns `x`."""
    if plan is None:
        return x
    prepared = x.new_empty(len(x), plan.layer.k + plan.blocks * plan.layer.rank)
    plan.launch(len(x), prepared, x, weight.smoothing, weight.down, len(x), plan.blocks)
    return prepared
