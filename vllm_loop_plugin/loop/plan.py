"""The plan: which stored layers run in which order, and the `loop_settings` that describe it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, field_validator

from vllm_loop_plugin.base.validation import StrictModel, invalid, is_integer, json_object

MAX_VISITS = 1024
RANGE_KEYS = ("start", "end", "eval_count", "scale")
PLAN_KEYS = (*RANGE_KEYS, "slices")
MAX_SCALE = 10
_LIMIT = f"a plan has at most {MAX_VISITS} visits"
_SCALE = f"a number from 0 to {MAX_SCALE}"


class Visit(NamedTuple):
    """One run of a stored layer, with a KV cache or a recurrent state of its own."""

    layer: int
    pass_index: int  # how often this layer has run before
    scale: float = 1  # of what each of its sublayers adds to the residual


class Between(NamedTuple):
    """A step of the family's own that runs between two passes, such as a norm. It has no cache."""

    passes_done: int


class Loop(NamedTuple):
    """A plan's one repeated range."""

    start: int  # the number of visits before it
    length: int  # the visits of one pass
    passes: int


@dataclass(frozen=True)
class Plan:
    """Ranges of stored layers, run one after another."""

    num_stored: int
    slices: tuple[range, ...]
    runs_between_passes: bool = False  # whether a `Between` precedes each repeat of a slice
    scales: tuple[float, ...] = ()  # one for each slice, or none if all are 1

    @property
    def scaled_slices(self) -> list[tuple[range, float]]:
        return list(zip(self.slices, self.scales or (1,) * len(self.slices), strict=True))

    def with_slices(self, scaled: Iterable[tuple[range, float]]) -> "Plan":
        """A copy of the plan with these (layers, scale) pairs, less any that is empty."""
        kept = [(layers, scale) for layers, scale in scaled if layers]
        slices, scales = tuple(each[0] for each in kept), tuple(each[1] for each in kept)
        return replace(self, slices=slices, scales=() if set(scales) == {1} else scales)

    @property
    def steps(self) -> tuple[Visit | Between, ...]:
        steps: list[Visit | Between] = []
        runs: Counter[int] = Counter()
        for layers, repeats in groupby(self.scaled_slices, key=itemgetter(0)):
            for passes_done, (_, scale) in enumerate(repeats):
                if passes_done and self.runs_between_passes:
                    steps.append(Between(passes_done))
                steps += (Visit(layer, runs[layer], scale) for layer in layers)
                runs.update(layers)
        return tuple(steps)

    @property
    def visits(self) -> tuple[int, ...]:
        """The stored layer that each visit runs."""
        return tuple(layer for layers in self.slices for layer in layers)

    @property
    def loop(self) -> Loop | None:
        """None if the repeats are not those of one range. A plan with no repeat is one pass."""
        visits, counts = self.visits, Counter(self.visits)
        passes = max(counts.values())
        body = tuple(layer for layer, count in counts.items() if count == passes)
        start = visits.index(body[0])
        is_once_elsewhere = set(counts.values()) <= {1, passes}
        is_in_a_row = visits[start : start + passes * len(body)] == passes * body
        return Loop(start, len(body), passes) if is_once_elsewhere and is_in_a_row else None

    @property
    def pass_ends(self) -> dict[int, int]:
        """For each of `steps` that ends a pass of the `loop`, the number of passes done."""
        start, length, passes = self.loop or (0, 0, 0)
        places = [index for index, step in enumerate(self.steps) if isinstance(step, Visit)]
        return {places[start + done * length - 1]: done for done in range(1, passes + 1)}

    @property
    def skipped(self) -> set[int]:
        """The stored layers that no visit runs."""
        return set(range(self.num_stored)) - set(self.visits)

    @property
    def boundaries(self) -> list[int]:
        """The stored layers from which, once it has reached them, the plan never goes back."""
        reached = zip(accumulate(self.visits, max), self.visits, strict=True)
        inside = {n for highest, layer in set(reached) for n in range(layer + 1, highest + 1)}
        return [layer for layer in range(1, self.num_stored) if layer not in inside]

    def within(self, layers: range) -> "Plan":
        """The part of the plan that runs these stored layers."""
        return self.with_slices(
            (range(max(each.start, layers.start), min(each.stop, layers.stop)), scale)
            for each, scale in self.scaled_slices
        )

    @property
    def order(self) -> str:
        spans = []
        for (layers, scale), repeats in groupby(self.scaled_slices):
            span = f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else f"{layers[0]}"
            span += f"@{scale:g}" * (scale != 1)
            passes = len(list(repeats))
            spans.append(span if passes == 1 else f"({span}) x{passes}")
        return ", ".join(spans)

    @property
    def short_form(self) -> str:
        """As `--plan` takes it, such as `0:18,12:18@0.5,18:30`."""
        return ",".join(
            f"{layers.start}:{layers.stop}" + f"@{scale}" * (scale != 1)
            for layers, scale in self.scaled_slices
        )

    def __str__(self) -> str:
        note = f" ({len(self.skipped)} skipped)" if self.skipped else ""
        return f"{len(self.visits)} visits of {self.num_stored} stored layers{note}: {self.order}"

    @classmethod
    def parse(cls, loop_settings: object, num_stored: int) -> "Plan":
        given = json_object("loop_settings", loop_settings)
        if "slices" in given:
            for key in filter(given.__contains__, RANGE_KEYS):
                remedy = "Give either slices, or start, end and eval_count."
                if key == "scale":
                    remedy = "A slice takes its scale as a third number, like [12, 18, 0.5]."
                raise invalid(f"loop_settings.{key}", given[key], remedy)
            listed = _Slices.parse("loop_settings", given, num_layers=num_stored)
            return cls(num_stored, ()).with_slices(listed.slices)
        loop = _Range.parse("loop_settings", given, num_layers=num_stored)
        repeats = [(loop.layers, loop.scale)] * (loop.eval_count - 1)
        first, last = [(range(loop.start), 1), (loop.layers, 1)], (range(loop.end, num_stored), 1)
        return cls(num_stored, ()).with_slices([*first, *repeats, last])


def check_passes(passes: int, num_repeated: int, num_stored: int) -> int:
    """A pydantic validator's check that so many passes keep a plan within `MAX_VISITS`."""
    most = 1 + (MAX_VISITS - num_stored) // max(num_repeated, 1)
    if not 1 <= passes <= most:
        choices = f"Set it to an integer from 1 to {most}" if most > 0 else "Use slices"
        raise ValueError(f"{choices} ({_LIMIT})")
    return passes


class LayerRange(StrictModel):
    """`start` and `end`. Pass `num_layers` to `parse`."""

    start: int = Field(description="the number of the first layer, an integer counted from 0")
    end: int = Field(description="the number after the last layer, an integer")

    @property
    def layers(self) -> range:
        return range(self.start, self.end)

    @field_validator("start", "end")
    @classmethod
    def _lies_in_the_model(cls, value: int, info: Any) -> int:
        count, start = info.context["num_layers"], info.data.get("start", 0)
        lowest, highest = (0, count - 1) if info.field_name == "start" else (start + 1, count)
        if not lowest <= value <= highest:
            raise ValueError(
                f"Set it to an integer from {lowest} to {highest} (the model has {count} layers, "
                "counted from 0, and end is excluded)"
            )
        return value


class RepeatedRange(LayerRange):
    eval_count: int = Field(description="the number of passes, an integer")

    @field_validator("eval_count")
    @classmethod
    def _fits_a_plan(cls, passes: int, info: Any) -> int:
        repeated = info.data.get("end", 0) - info.data.get("start", 0)
        return check_passes(passes, repeated, info.context["num_layers"])


class _Range(RepeatedRange):
    scale: float = Field(1, ge=0, le=MAX_SCALE, description=_SCALE)  # of passes after the first
    slices: None = None  # listed so that a misspelling of it gets a suggestion


def _as_slice(given: Any, info: Any) -> tuple[range, float]:
    count = info.context["num_layers"]
    is_slice = isinstance(given, list | tuple) and len(given) in (2, 3)
    if not (is_slice and all(map(is_integer, given[:2])) and 0 <= given[0] < given[1] <= count):
        raise ValueError(
            f"Set it to two integers with 0 <= start < end <= {count}, the model's number of layers"
        )
    start, end, scale = (*given, 1)[:3]
    if not ((is_integer(scale) or isinstance(scale, float)) and 0 <= scale <= MAX_SCALE):
        raise ValueError(f"Set its third item, the scale, to {_SCALE}")
    return range(start, end), scale


class _Slices(StrictModel):
    slices: list[Annotated[Any, AfterValidator(_as_slice)]] = Field(
        strict=False,
        min_length=1,
        max_length=MAX_VISITS,
        fail_fast=True,
        description=f"a list of [start, end] pairs, like [[0, 20], [10, 30]] ({_LIMIT})",
    )

    @field_validator("slices")
    @classmethod
    def _fits_a_plan(cls, slices: list[tuple[range, float]]) -> list[tuple[range, float]]:
        if sum(len(layers) for layers, _ in slices) > MAX_VISITS:
            raise ValueError(f"Shorten it: {_LIMIT}")
        return slices
