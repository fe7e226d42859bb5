"""Compiles this folder's kernels, each for one layer and one card."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any, NamedTuple

import torch

from vllm_loop_plugin.kernels.runtime.nvrtc import Kernel
from vllm_loop_plugin.kernels.w4.fp4.cuda_source import Shape, compile_parts
from vllm_loop_plugin.kernels.w4.fp4.few_tokens import HEADER
from vllm_loop_plugin.kernels.w4.svdquant.layout import Codes, Layer

FOLDER = files(__package__)


class Card(NamedTuple):
    architecture: str  # like "sm_89"
    processors: int
    is_hopper: bool  # the others run without `wgmma`, clusters and early starts
    device: torch.device | None = None


@functools.cache
def card_of(device: torch.device) -> Card:
    facts = torch.cuda.get_device_properties(device)
    is_hopper = (facts.major, facts.minor) == (9, 0)
    architecture = f"sm_{facts.major}{facts.minor}{'a' * is_hopper}"
    return Card(architecture, facts.multi_processor_count, is_hopper, device)


def shape_of(layer: Layer) -> Shape:
    """That of an FP4 weight with as many bytes of scales."""
    return Shape(layer.n, layer.k, 32 if layer.codes is Codes.SIGNED else 16, layer.dtype)


class Program(NamedTuple):
    """A kernel that may not have been compiled yet."""

    name: str
    parts: tuple[Any, ...]
    layer: Layer
    card: Card
    defines: tuple[tuple[str, int], ...]
    threads: int
    shared_bytes: int = 0

    def compile(self) -> bytes:
        defines = {
            "PORTABLE": not self.card.is_hopper,
            "INTEGER": self.layer.codes is not Codes.FP4,
            "PADDED_N": self.layer.padded_n,
            "RANK": self.layer.rank,
        } | dict(self.defines)
        parts = [HEADER, FOLDER / "common.cuh", *self.parts]
        numbers = {name.upper(): int(value) for name, value in defines.items()}
        return compile_parts(parts, shape_of(self.layer), self.card.architecture, numbers)


_loaded: dict[Program, Kernel] = {}


def _in_threads(programs: list[Program]) -> list[bytes]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(Program.compile, programs))


def load_all(
    programs: Iterable[Program], compile_all: Callable[[list[Program]], list[bytes]] = _in_threads
) -> None:
    new = list(set(programs) - _loaded.keys())
    for each, cubin in zip(new, compile_all(new), strict=True):
        with torch.cuda.device(each.card.device):
            sizes = (each.threads, each.shared_bytes)
            _loaded[each] = Kernel(cubin, each.name, *sizes, pdl=each.card.is_hopper)


def kernel_of(program: Program) -> Kernel:
    """Compiles it if `load_all` has not."""
    if program not in _loaded:
        load_all([program])
    return _loaded[program]
