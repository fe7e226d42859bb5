"""Timing that the kernel benchmarks share."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import torch

COLD_BYTES = 150 << 20  # over twice the L2 of a Hopper card


def describe_machine() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("vllm", "torch", "triton"))
    return f"{torch.cuda.get_device_name()}; {versions}"


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):  # cuBLAS allocates its workspace once for each stream
        torch.ones(64, 64, device="cuda").bfloat16().matrix_power(2)
    return stream


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    work()  # compiles
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # Not `torch.cuda.graph`, which collects garbage for a good part of a second.
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        work()
        graph.capture_end()
    return graph


def median_microseconds(
    graphs: Mapping[str, torch.cuda.CUDAGraph], rounds: int = 11
) -> dict[str, float]:
    """Replays the graphs in turn, so that a drift in the clocks hits all alike."""
    events = []
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the timed replay is launched
            start.record()
            graph.replay()
            end.record()
            events.append((name, start, end))
    torch.cuda.synchronize()
    return {
        name: 1000 * statistics.median(a.elapsed_time(b) for owner, a, b in events if owner == name)
        for name in graphs
    }


def copy_bytes_per_microsecond() -> float:
    """The card's bandwidth as a large copy gets it, reads and writes together."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    graphs = {"copy": capture(lambda: torch.neg(source, out=target))}
    return 2 * source.nbytes / median_microseconds(graphs)["copy"]


def summarize(
    cells: Mapping[Any, Mapping[str, float]], rivals: Sequence[str], most_few_tokens: int
) -> None:
    """Our speed against the fastest rival of each cell. A cell's key ends with its tokens."""
    for sign, is_few in {"<=": True, ">": False}.items():
        ratios = {
            cell: min(times[rival] for rival in rivals) / times["ours"]
            for cell, times in cells.items()
            if (cell[-1] <= most_few_tokens) == is_few
        }
        worst = min(ratios, key=ratios.__getitem__)
        print(
            f"Against {', '.join(rivals)}, M {sign} {most_few_tokens}: geometric mean "
            f"{statistics.geometric_mean(ratios.values()):.3f}x, "
            f"worst cell {ratios[worst]:.2f}x at {worst}"
        )
