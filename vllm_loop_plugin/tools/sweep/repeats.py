"""The plans that a sweep tries."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import NamedTuple

from vllm_loop_plugin.loop.plan import MAX_VISITS, Plan

MAX_PLANS = 50_000


class Repeat(NamedTuple):
    """A plan that repeats one range. Its fields are the plan's `loop_settings`."""

    start: int
    end: int
    eval_count: int
    scale: float

    def short_form(self, num_layers: int) -> str:
        repeats = [(range(self.start, self.end), self.scale)] * (self.eval_count - 1)
        slices = [(range(self.end), 1), *repeats, (range(self.end, num_layers), 1)]
        return Plan(num_layers, ()).with_slices(slices).short_form


UNLOOPED = Repeat(0, 0, 1, 1)


def all_repeats(
    layers: slice, passes: Sequence[int], scales: Sequence[float], num_layers: int
) -> list[Repeat]:
    """Every range inside `layers`, in an order in which neighbours share the most visits."""
    first, last = layers.start or 0, num_layers if layers.stop is None else layers.stop
    if not first < last <= num_layers:
        raise ValueError(
            f"--layers is {first}:{last}, but the model has {num_layers} layers. Set it to A:B "
            f"with 0 <= A < B <= {num_layers}."
        )
    width = last - first
    if (visits := num_layers + width * (max(passes) - 1)) > MAX_VISITS:
        raise ValueError(
            f"The longest plan would have {visits:,} visits, and the limit is {MAX_VISITS}. Lower "
            "--passes, or narrow --layers."
        )
    if (count := width * (width + 1) // 2 * len(passes) * len(scales)) > MAX_PLANS:
        raise ValueError(
            f"That is {count:,} plans, and the limit is {MAX_PLANS:,}. Narrow --layers, or give "
            "fewer --passes or --scales."
        )
    ranges = sorted(combinations(range(first, last + 1), 2), key=lambda ends: ends[1])
    choices = product(ranges, scales, sorted(passes))
    return [Repeat(start, end, count, scale) for (start, end), scale, count in choices]
