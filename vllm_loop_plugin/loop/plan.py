"""The plan of visits, and the `loop_settings` that describe it."""

from dataclasses import dataclass
from itertools import groupby

from vllm_loop_plugin.base.validation import Fields, brief, is_integer

MAX_VISITS = 1024
RANGE_KEYS = ("start", "end", "eval_count")
PLAN_KEYS = (*RANGE_KEYS, "slices")


@dataclass(frozen=True)
class Plan:
    """Ranges of stored layers, run one after another."""

    num_stored: int
    slices: tuple[range, ...]

    @property
    def visits(self) -> tuple[int, ...]:
        """The stored layer that each visit runs."""
        return tuple(layer for layers in self.slices for layer in layers)

    def __str__(self) -> str:
        steps = []
        for layers, repeats in groupby(self.slices):
            span = f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else f"{layers[0]}"
            passes = len(list(repeats))
            steps.append(span if passes == 1 else f"({span}) x{passes}")
        skipped = self.num_stored - len(set(self.visits))
        note = f" ({skipped} skipped)" if skipped else ""
        order = ", ".join(steps)
        return f"{len(self.visits)} visits of {self.num_stored} stored layers{note}: {order}"

    @classmethod
    def parse(cls, loop_settings: object, num_stored: int) -> "Plan":
        fields = Fields("loop_settings", loop_settings)
        fields.allow_only(*PLAN_KEYS)
        read = _read_slices if "slices" in fields.values else _read_repeated_range
        return cls(num_stored, read(fields, num_stored))


def _read_repeated_range(fields: Fields, num_stored: int) -> tuple[range, ...]:
    looped = fields.layer_range(num_stored)
    if num_stored > MAX_VISITS:
        fields.refuse("eval_count", f"Use slices: a plan has at most {MAX_VISITS} visits.")
    most = 1 + (MAX_VISITS - num_stored) // len(looped)
    passes = fields.integer("eval_count", 1, most, f" (a plan has at most {MAX_VISITS} visits)")
    slices = (range(looped.start), *[looped] * passes, range(looped.stop, num_stored))
    return tuple(layers for layers in slices if layers)


def _read_slices(fields: Fields, num_stored: int) -> tuple[range, ...]:
    for key in RANGE_KEYS:
        if key in fields.values:
            fields.refuse(key, "Give either slices, or start, end and eval_count.")
    pairs = fields.values["slices"]
    if not isinstance(pairs, list | tuple) or not pairs:
        fields.refuse("slices", "Set it to a list of [start, end] pairs, like [[0, 20], [10, 30]].")
    slices, visits = [], 0
    for index, pair in enumerate(pairs):
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(map(is_integer, pair))
        if not (is_pair and 0 <= pair[0] < pair[1] <= num_stored):
            raise ValueError(
                f"loop_settings.slices[{index}] is {brief(pair)}. Set it to two integers with "
                f"0 <= start < end <= {num_stored}, the model's number of layers."
            )
        slices.append(range(*pair))
        visits += len(slices[-1])
        if visits > MAX_VISITS:
            fields.refuse("slices", f"Shorten it: a plan has at most {MAX_VISITS} visits.")
    return tuple(slices)
