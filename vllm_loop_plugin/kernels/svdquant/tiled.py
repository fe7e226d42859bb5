"""Launches `triton_kernels`: a product in tiles, or for very many tokens, a matrix for cuBLAS."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fp4.many_tokens import SCRATCH_BYTES
from vllm_loop_plugin.kernels.ops import supports_pdl
from vllm_loop_plugin.kernels.svdquant import triton_kernels
from vllm_loop_plugin.kernels.svdquant.layout import Layer, Packed

# Each kernel is set up for the first of these that holds all the tokens, or else for the last.
SIZES = (32, 64, 128, 256, 512, 2048)


class Tiling(NamedTuple):
    tokens: int
    tiles: int  # of 64 outputs
    split: int
    warps: int = 4
    stages: int = 4


def size_for(tokens: int) -> int:
    return next((size for size in SIZES if tokens <= size), SIZES[-1])


def _options(layer: Layer, like: Tensor) -> dict[str, Any]:
    pdl = supports_pdl(like.device)
    constants = {"K": layer.k, "RANK": layer.rank, "CODES": int(layer.codes), "PDL": pdl}
    return constants | ({"launch_pdl": True} if pdl else {})


def slices_for(layer: Layer, size: int) -> int:
    """Few tokens fill the card only if their inputs are split."""
    most = 16 if size <= 32 else 8 if size <= 256 else 4 if size <= 512 else 2
    return min(math.ceil(layer.k / 256), most)


def prepare(x: Tensor, weight: Packed, layer: Layer, size: int) -> Tensor:
    """[tokens, K] -> [tokens, K + slices * rank]."""
    slices, ranks = slices_for(layer, size), 16 if layer.rank <= 16 else 32
    prepared = x.new_empty(len(x), layer.k + slices * layer.rank)
    grid = (math.ceil(len(x) / 16), slices, max(math.ceil(layer.rank / ranks), 1))
    triton_kernels.prepare[grid](
        prepared,
        x,
        weight.smoothing,
        weight.down,
        len(x),
        SLICES=slices,
        ROUNDS=layer.rounds,
        UNSIGNED=layer.is_unsigned,
        BLOCK_M=16,
        BLOCK_K=256,
        BLOCK_R=ranks,
        num_warps=8 if size <= 256 else 4,
        **_options(layer, x),
    )
    return prepared


def choose_tiling(layer: Layer, size: int, processors: int) -> Tiling:
    tokens = min(size, 128)
    blocks = size // tokens * layer.padded_n // 128
    split = max(min(2 * processors // blocks, layer.k // 512, 8), 1)
    return Tiling(tokens, 2, split, warps=4, stages=3)  # with 8 warps, Triton 3.6 has a race


def multiply(
    x: Tensor, weight: Packed, layer: Layer, bias: Tensor | None, size: int, tiling: Tiling
) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]. No sum depends on the number of tokens."""
    tokens, y = len(x), x.new_empty(len(x), layer.n)
    parts = y if tiling.split == 1 else x.new_empty(tiling.split, *y.shape, dtype=torch.float32)
    grid = (math.ceil(tokens / tiling.tokens), math.ceil(layer.n / 64 / tiling.tiles), tiling.split)
    options = _options(layer, x)
    triton_kernels.product[grid](
        parts,
        prepare(x, weight, layer, size) if layer.smooths else x,
        *weight[:3],
        weight.up,
        bias,
        tokens,
        N=layer.n,
        PADDED_N=layer.padded_n,
        SLICES=slices_for(layer, size),
        BLOCK_M=tiling.tokens,
        TILES=tiling.tiles,
        SPLIT=tiling.split,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **options,
    )
    if tiling.split > 1:
        pdl = {key: value for key, value in options.items() if key in ("PDL", "launch_pdl")}
        blocks = (math.ceil(y.numel() / 1024),)
        triton_kernels.add_parts[blocks](y, parts, tokens, layer.n, tiling.split, 1024, **pdl)
    return y


def multiply_densely(
    x: Tensor, weight: Packed, layer: Layer, bias: Tensor | None, size: int, tiles: int = 1
) -> Tensor:
    """With 16-bit activations, the smoothing and the branch become part of the matrix."""
    y, slices = x.new_empty(len(x), layer.n), layer.rounds * slices_for(layer, size)
    if layer.rounds:
        x = prepare(x, weight, layer, size)
    most_rows = max(SCRATCH_BYTES // (2 * x.shape[1]) // 128, 1) * 128
    scratch = x.new_empty(min(layer.padded_n, most_rows), x.shape[1])
    for first in range(0, layer.n, most_rows):
        end = min(first + most_rows, layer.n)
        triton_kernels.decode[layer.k // 64, math.ceil((end - first) / 64 / tiles)](
            scratch,
            *weight[:4],
            weight.down,
            weight.up,
            first // 64,
            PADDED_N=layer.padded_n,
            SLICES=slices,
            TILES=tiles,
            **_options(layer, x),
        )
        rows, outputs = scratch[: end - first], y[:, first:end]
        if bias is None:
            outputs.addmm_(x, rows.T, beta=0)
        else:
            torch.addmm(bias[first:end], x, rows.T, out=outputs)
    return y
