"""For the most tokens: decode the weight into a scratch buffer, and let cuBLAS multiply."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.many_tokens import SCRATCH_BYTES
from vllm_loop_plugin.kernels.w4.svdquant import prepare
from vllm_loop_plugin.kernels.w4.svdquant.cuda_source import FOLDER, Card, Program, kernel_of
from vllm_loop_plugin.kernels.w4.svdquant.layout import Layer, Packed

_WARPS = 4


class Plan(NamedTuple):
    size: int
    programs: tuple[Program, ...]  # the decoder's is last


@functools.cache
def plan(layer: Layer, card: Card, size: int) -> Plan:
    defines = (("warps", _WARPS), ("smooths", layer.smooths), ("folds", not layer.rounds))
    decoder = Program("decode", (FOLDER / "via_cublas.cu",), layer, card, defines, 32 * _WARPS)
    before = [prepare.program(layer, card, size)] if layer.rounds else []
    return Plan(size, (*before, decoder))


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, plan: Plan) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]."""
    layer, decode = plan.programs[-1].layer, kernel_of(plan.programs[-1])
    y = x.new_empty(len(x), layer.n)
    if layer.rounds:
        x = prepare.prepare(x, weight, layer, plan.programs[-1].card, plan.size)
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
