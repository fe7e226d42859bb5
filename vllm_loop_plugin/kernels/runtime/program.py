"""CUDA C++ compiled at run time, so that the wheel is pure Python and users need no compiler."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, get_args

from vllm_loop_plugin.kernels.runtime import disk_cache, nvrtc
from vllm_loop_plugin.kernels.runtime.card import Card, GpuFeature

PACKAGE = Path(__file__).parents[2]  # sources and `#include`s are relative to it

Defines = tuple[str, ...]


@functools.cache
def defines(**constants: int | str) -> Defines:
    """Macros for a `Program`. Their names are capitalized."""
    values = {name: v if isinstance(v, str) else int(v) for name, v in constants.items()}
    return tuple(f"-D{name.upper()}={value}" for name, value in values.items())


@functools.cache
def _headers() -> list[str]:
    return [header.read_text() for header in sorted(PACKAGE.rglob("*.cuh"))]


class Program(NamedTuple):
    """One variant of a kernel, for one GPU. It is compiled and loaded at its first launch.

    The source gets the GPU's features as macros, like HAS_FP8. It must call `await_inputs` or
    `wait_for_previous_kernel` (include/memory.cuh) before it writes, or reads its inputs.
    """

    source: str
    name: str  # of the `extern "C"` function
    card: Card
    defines: Defines
    threads: int
    shared_bytes: int = 0

    def options(self) -> tuple[str, ...]:
        card = self.card
        features = defines(**{f"has_{name}": card.has(name) for name in get_args(GpuFeature)})
        target = f"--gpu-architecture=sm_{card.capability}" + "a" * card.has("wgmma")
        return (target, "--std=c++17", *features, *self.defines)

    def compile(self) -> bytes:
        """Returns the cubin. This needs no GPU."""
        source, options = (PACKAGE / self.source).read_text(), self.options()
        return disk_cache.cached(
            "cubins",
            self.name,
            (source, _headers(), options, nvrtc.version()),
            lambda: nvrtc.compile_cubin(source, self.source, [*options, f"-I{PACKAGE}"]),
        )

    def launch(self, blocks: int, *arguments: nvrtc.Argument) -> None:
        """A tensor is passed as its address, None as a null pointer, and a number in 32 bits."""
        if self not in _loaded:
            load([self])
        _loaded[self](blocks, *arguments)


_loaded: dict[Program, nvrtc.Kernel] = {}


def load(programs: Iterable[Program]) -> None:
    """Call it at startup, so that no request waits for the compiler."""
    new = list(set(programs) - _loaded.keys())
    with ThreadPoolExecutor() as pool:
        for each, cubin in zip(new, pool.map(Program.compile, new), strict=True):
            _loaded[each] = nvrtc.Kernel(
                cubin, each.name, each.card, each.threads, each.shared_bytes
            )
