"""Compiles the FP4 kernels, each for one layer's shape."""

from importlib.resources import files
from typing import Any, NamedTuple

import torch

from vllm_loop_plugin.kernels.runtime.nvrtc import compile_cubin
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import PAD_K, PAD_N


class Shape(NamedTuple):
    n: int
    k: int
    group: int
    dtype: torch.dtype

    @property
    def padded_k(self) -> int:
        return self.k + -self.k % PAD_K


def compile_for_hopper(file: Any, shape: Shape, *headers: Any, **more_defines: int) -> bytes:
    return compile_parts([*headers, file], shape, "sm_90", more_defines)


def compile_parts(
    parts: list[Any], shape: Shape, architecture: str, more_defines: dict[str, int]
) -> bytes:
    defines = {
        "N": shape.n,
        "K": shape.k,
        "PADDED_N": shape.n + -shape.n % PAD_N,
        "PADDED_K": shape.padded_k,
        "GROUP": shape.group,
        "BF16": int(shape.dtype == torch.bfloat16),
    }
    source = "".join(part.read_text() for part in (files(__package__) / "decode.cuh", *parts))
    return compile_cubin(source, defines | more_defines, architecture)
