"""`fp4/few_tokens.cu` with `tiles.cuh` and `branch.cuh`: a whole layer in one launch, on Hopper."""

import functools
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fp4 import few_tokens as fp4
from vllm_loop_plugin.kernels.fp4.cuda_source import Shape
from vllm_loop_plugin.kernels.fp4.schedule import Schedule, choose_schedule
from vllm_loop_plugin.kernels.nvrtc import Kernel
from vllm_loop_plugin.kernels.svdquant import tiled
from vllm_loop_plugin.kernels.svdquant.layout import MOST_TOKENS, Codes, Layer, Packed, most_slices


class Variant(NamedTuple):
    tokens: int
    blocks: int
    kernel: Kernel


def shape_of(layer: Layer) -> Shape:
    """That of an FP4 weight with as many bytes of scales."""
    return Shape(layer.n, layer.k, 32 if layer.codes is Codes.SIGNED else 16, layer.dtype)


def schedule_for(layer: Layer, tokens: int, processors: int) -> Schedule:
    return choose_schedule(shape_of(layer), tokens, processors)


def shared_bytes(layer: Layer, schedule: Schedule) -> int:
    smoothing = layer.smooths * (schedule.warps_k * schedule.depth * 32 + 16)
    return schedule.shared_bytes(shape_of(layer)) + schedule.stages * smoothing


def compile_variant(layer: Layer, schedule: Schedule, processors: int) -> bytes:
    shape, units = shape_of(layer), layer.rank // 8
    if layer.rounds:
        slices, producers = tiled.slices_for(layer, MOST_TOKENS), 0
    else:  # all blocks wait for the producers, so these must be able to run at the same time
        producers = min(schedule.blocks(shape), processors // 2)
        slices = max(min(producers // max(units, 1), most_slices(layer.k)), 1)
        producers = min(producers, slices * units)
    defines = {
        "SVDQUANT": 1,
        "INTEGER": int(layer.codes is not Codes.FP4),
        "SMOOTHS": int(layer.smooths and not layer.rounds),
        "ROW": layer.k + layer.rounds * slices * layer.rank,
        "PADDED_N": layer.padded_n,
        "RANK": layer.rank,
        "SLICES": slices,
        "PRODUCERS": producers,
    }
    headers = (files(__package__) / name for name in ("tiles.cuh", "branch.cuh"))
    return fp4.compile_variant(shape, schedule, *headers, **defines)


def load_variant(layer: Layer, schedule: Schedule, cubin: bytes) -> Variant:
    threads = 32 * schedule.warps_n * schedule.warps_k
    kernel = Kernel(cubin, "fp4_few_tokens", threads, shared_bytes(layer, schedule))
    return Variant(schedule.tokens, schedule.blocks(shape_of(layer)), kernel)


@functools.cache
def variants_for(layer: Layer, device: torch.device) -> list[Variant]:
    """The first call compiles, so make it before serving."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    schedules = [schedule_for(layer, tokens, processors) for tokens in fp4.VARIANTS]
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(lambda each: compile_variant(layer, each, processors), schedules))
    with torch.cuda.device(device):
        return [load_variant(layer, *pair) for pair in zip(schedules, cubins, strict=True)]


def multiply(x: Tensor, weight: Packed, layer: Layer, bias: Tensor | None) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N], in a launch for every 32 tokens."""
    y, variants = x.new_empty(len(x), layer.n), variants_for(layer, x.device)
    if layer.rounds:
        x = tiled.prepare(x, weight, layer, MOST_TOKENS)
    for first in range(0, len(x), MOST_TOKENS):
        tokens = min(len(x) - first, MOST_TOKENS)
        _, blocks, kernel = next(each for each in variants if tokens <= each.tokens)
        rows = (y[first:], x[first:]) if first else (y, x)
        kernel(blocks, *rows, *weight[:3], bias, *weight[4:], tokens)
    return y
