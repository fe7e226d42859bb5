"""Compiles and launches `linear.cu`."""

import functools
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.nvrtc import Kernel, compile_cubin
from vllm_loop_plugin.speech.kernels.talker.reference import Norm

MOST_ROWS = 48  # every block reads all rows, so from 64 on cuBLAS is as fast
_BLOCKS = 128


class Shape(NamedTuple):
    n: int
    k: int
    normed: bool
    gated: bool
    fp32_out: bool
    halves: int  # of an MMA's 16 rows

    @property
    def warps(self) -> int:
        return 8 if self.k % 256 == 0 else 4

    @property
    def output_tiles(self) -> int:
        """Of 8 outputs in a block, for about one block on each SM."""
        most = min(max(self.n // (8 * _BLOCKS), 1), 4)
        return next(tiles for tiles in range(most, 0, -1) if self.n % (8 * tiles) == 0)


def fits(weight: Tensor) -> bool:
    n, k = weight.shape
    is_plain = weight.dtype == torch.bfloat16 and weight.is_contiguous()
    return is_plain and n % 8 == 0 and k % 128 == 0 and k <= 3072


def compile_for(shape: Shape) -> bytes:
    defines = {name.upper(): int(value) for name, value in shape._asdict().items()}
    defines |= {"WARPS": shape.warps, "TILES": shape.output_tiles * (1 + shape.gated)}
    return compile_cubin((files(__package__) / "linear.cu").read_text(), defines, "sm_90")


@functools.cache
def _kernel(shape: Shape, device: torch.device) -> Kernel:
    with torch.cuda.device(device):
        return Kernel(compile_for(shape), "talker_linear", 32 * shape.warps)


def linear(
    x: Tensor,
    weight: Tensor,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    is_gated: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`reference.linear` on contiguous tensors. A shape's first call compiles."""
    (rows, inputs), outputs = x.shape, len(weight) // (1 + is_gated)
    halves = 1 if rows <= 8 else 2
    shape = Shape(outputs, inputs, norm is not None, is_gated, dtype == torch.float32, halves)
    y = x.new_empty(rows, outputs, dtype=dtype)
    norm_weight, eps = norm or (None, 0.0)
    blocks = outputs // (8 * shape.output_tiles)
    _kernel(shape, x.device)(blocks, y, x, weight, norm_weight, residual, float(eps), rows)
    return y
