"""Where Nunchaku stores each value of a layer's tensors.

Stored shapes only give sizes: each tensor is in the order in which Nunchaku's warps read it.
"""

import math
from typing import NamedTuple

from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP
from vllm_loop_plugin.kernels.w4.svdquant.reference import INT4_GROUP


class Layout(NamedTuple):
    """The stored values, viewed as `sizes` and permuted by `order`, are the `padded` tensor."""

    stored: tuple[int, ...]  # counting codes, not bytes
    padded: tuple[int, ...]
    logical: tuple[int, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]
    fill: int = 0

    def read(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.sizes).permute(self.order).reshape(self.padded)

    def crop(self, padded: Tensor) -> Tensor:
        return padded[tuple(map(slice, self.logical))]

    def write(self, tensor: Tensor) -> Tensor:
        assert tensor.shape == self.logical, (tensor.shape, self.logical)
        padded = tensor.new_full(self.padded, self.fill)
        self.crop(padded).copy_(tensor)
        inverse = [self.order.index(axis) for axis in range(len(self.order))]
        permuted = padded.view([self.sizes[axis] for axis in self.order]).permute(inverse)
        return permuted.reshape(self.stored).contiguous()


def _up_to(size: int, multiple: int) -> int:
    return size + -size % multiple


def svdquant_layouts(n: int, k: int, rank: int, is_fp4: bool) -> dict[str, Layout]:
    rows, inputs, ranks = _up_to(n, 128), _up_to(k, 128), _up_to(rank, 16)
    group, tiles = NVFP4_GROUP if is_fp4 else INT4_GROUP, (rows // 128, inputs // 64)

    def vector(size: int, padded: int) -> Layout:
        return Layout((padded,), (padded,), (size,), (padded // 16, 4, 2, 2), (0, 2, 1, 3), fill=1)

    def low_rank(padded: int) -> tuple[int, ...]:
        return (padded // 16, ranks // 16, 8, 4, 2, 2, 2)

    codes = ((*tiles, 8, 8, 4, 2, 2, 8), (0, 2, 5, 3, 1, 6, 4, 7))
    scale_shapes = ((inputs // group, rows), (rows, inputs // group), (n, math.ceil(k / group)))
    scales = (
        ((*tiles, 8, 4, 4, 4), (0, 4, 3, 2, 1, 5))
        if is_fp4
        else ((*tiles, 8, 4, 2, 2), (0, 2, 4, 3, 5, 1))
    )
    down = (low_rank(inputs), (1, 4, 2, 0, 5, 3, 6))
    up = (low_rank(rows), (0, 4, 2, 1, 5, 3, 6))
    return {
        "qweight": Layout((rows, inputs), (rows, inputs), (n, k), *codes),
        "wscales": Layout(*scale_shapes, *scales, fill=1),
        "proj_down": Layout((inputs, ranks), (ranks, inputs), (rank, k), *down),
        "proj_up": Layout((rows, ranks), (rows, ranks), (n, rank), *up),
        **dict.fromkeys(("smooth_factor", "smooth_factor_orig"), vector(k, inputs)),
        **dict.fromkeys(("bias", "wcscales"), vector(n, rows)),
        "wtscale": Layout((1,), (1,), (1,), (1,), (0,)),
    }


def awq_layouts(n: int, k: int, pads_groups: bool = True) -> dict[str, Layout]:
    groups = k // INT4_GROUP
    rows = _up_to(groups, 16) if pads_groups else groups
    codes = ((n // 4, groups, 4, 2, 8, 4), (0, 2, 1, 3, 5, 4))
    by_group = Layout((rows, n), (n, rows), (n, groups), (rows, n), (1, 0))
    return {
        "qweight": Layout((n // 4, 4 * k), (n, k), (n, k), *codes),
        **dict.fromkeys(("wscales", "wzeros"), by_group),
        "smooth_factor": Layout((k,), (k,), (k,), (k,), (0,)),
        "bias": Layout((n,), (n,), (n,), (n,), (0,)),
    }
