"""Compiles and launches `prepare.cu`."""

import functools
import math

from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.cuda_source import FOLDER, Card, Program, kernel_of
from vllm_loop_plugin.kernels.w4.svdquant.layout import Layer, Packed

_WARPS = 8


def _tokens_of_a_block(size: int) -> int:
    return 8 if size <= 128 else 16 if size <= 512 else 32


def slices_for(layer: Layer, size: int) -> int:
    """Few tokens fill the card only if their inputs are split. `size` bounds the tokens."""
    most = 16 if size <= 32 else 8 if size <= 256 else 4 if size <= 2048 else 2
    return min(math.ceil(layer.k / (64 * _WARPS)), most)


@functools.cache
def program(layer: Layer, card: Card, size: int) -> Program:
    defines = {"tokens": _tokens_of_a_block(size), "warps": _WARPS}
    defines |= {"rounds": layer.rounds, "unsigned": layer.is_unsigned}
    parts, of_any_width = (FOLDER / "prepare.cu",), layer._replace(n=1)
    return Program("prepare", parts, of_any_width, card, tuple(defines.items()), 32 * _WARPS)


def prepare(x: Tensor, weight: Packed, layer: Layer, card: Card, size: int) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, K + slices * rank]."""
    tokens, slices = len(x), slices_for(layer, size)
    prepared = x.new_empty(tokens, layer.k + slices * layer.rank)
    blocks = math.ceil(tokens / _tokens_of_a_block(size)) * slices
    kernel = kernel_of(program(layer, card, size))
    kernel(blocks, prepared, x, weight.smoothing, weight.down, tokens, slices)
    return prepared
