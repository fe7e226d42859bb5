"""Joins the shards of a fused layer, such as q, k and v, into as few GEMMs as possible."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import BY_OUTPUT, Weight


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else a.equal(b)


def _stack(weights: list[Weight]) -> Weight:
    """Stacks weights that share their smoothing. Differing low-rank parts add up their ranks."""
    first = weights[0]
    stacked: dict[str, Any] = {
        name: torch.cat([getattr(each, name) for each in weights])
        for name in BY_OUTPUT
        if getattr(first, name) is not None
    }
    if not all(_is_same(first.down, each.down) for each in weights):
        stacked["down"] = torch.cat([each.down for each in weights if each.down is not None])
        stacked["up"] = torch.block_diag(*(each.up for each in weights))
    return replace(first, **stacked)


def joined(shards: list[Weight]) -> list[Weight]:
    """Stacks each run of adjacent shards that share their smoothing."""
    runs = [[shards[0]]]
    for shard in shards[1:]:
        if _is_same(shard.smoothing, runs[-1][0].smoothing):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    return list(map(_stack, runs))
