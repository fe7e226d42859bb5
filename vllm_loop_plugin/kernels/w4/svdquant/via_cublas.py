"""For the largest batches: decode the weight into a scratch buffer, and let cuBLAS multiply."""

import functools
import math

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.w4.fp4.many_tokens import SCRATCH_BYTES
from vllm_loop_plugin.kernels.w4.svdquant import prepare
from vllm_loop_plugin.kernels.w4.svdquant.layout import LayerSpec, Packed
from vllm_loop_plugin.kernels.w4.svdquant.prepare import KernelPlan

_WARPS = 4


@functools.cache
def plan(layer: LayerSpec, card: Card, size: int) -> KernelPlan:
    macros = defines(
        **layer.constants(), warps=_WARPS, smooths=layer.smooths, folds=not layer.rounds
    )
    decoder = Program("kernels/w4/svdquant/via_cublas.cu", "decode", card, macros, 32 * _WARPS)
    before = prepare.plan(layer, card, size) if layer.rounds else None
    return KernelPlan(layer, decoder, size, blocks=0, prepare=before)  # the grid is by rows


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, plan: KernelPlan) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]."""
    layer, decode = plan.layer, plan.program.launch
    y, x = x.new_empty(len(x), layer.n), prepare.run(x, weight, plan.prepare)
    row = x.shape[1]
    most_rows = max(SCRATCH_BYTES // (2 * row) // 256, 1) * 256
    scratch = x.new_empty(min(layer.padded_n, most_rows), row)
    for first in range(0, layer.n, most_rows):
        end = min(first + most_rows, layer.n)
        rows, outputs = scratch[: end - first], y[:, first:end]
        blocks = math.ceil(math.ceil(len(rows) / 64) * (layer.k // 64) / _WARPS)
        decode(blocks, scratch, *weight[:4], weight.down, weight.up, first, len(rows), row)
        if layer.rounds and weight.up is not None:  # once for each slice's projection
            rows[:, layer.k :].unflatten(1, (-1, layer.rank)).copy_(weight.up[first:end, None])
        if bias is None:
            outputs.addmm_(x, rows.T, beta=0)
        else:
            torch.addmm(bias[first:end], x, rows.T, out=outputs)
    return y
