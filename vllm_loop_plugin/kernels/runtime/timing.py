"""Times GPU work without a CUDA graph, which cannot be captured while an engine loads."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

_ROUNDS = 9
_FASTEST_CLOCK = 3e9


def median_microseconds(works: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The works take turns, and each starts with nothing of its own in L2."""
    size = 2 * torch.cuda.get_device_properties(device).L2_cache_size
    other_data = torch.zeros(size // 4, dtype=torch.float32, device=device)

    def queue_round() -> list[tuple[torch.cuda.Event, torch.cuda.Event]]:
        events = []
        for work in (*works, lambda: None):  # the last one measures the events themselves
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            other_data.sum()
            start.record()
            work()
            end.record()
            events.append((start, end))
        return events

    queue_round()  # compiles
    began = time.perf_counter()
    queue_round()
    cycles, rounds = int(2 * (time.perf_counter() - began) * _FASTEST_CLOCK), []
    for _ in range(_ROUNDS):
        torch.cuda._sleep(cycles)  # until all is queued, so that the GPU never waits for Python
        rounds.append(queue_round())
    torch.cuda.synchronize(device)
    *times, idle = (
        1000 * statistics.median(start.elapsed_time(end) for start, end in column)
        for column in zip(*rounds, strict=True)
    )
    return [max(each - idle, 0.1) for each in times]
