"""Strict reading of JSON objects. Each error names the field, its value and the remedy."""

import difflib
import re
import reprlib
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_REQUIRED: Any = object()


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an integer of thousands of digits.
        return repr(x) if abs(x) < 10**30 else "a number of over 30 digits"


brief = _Brief().repr


def is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def one_line(error: BaseException, limit: int) -> str:
    """A library's message, to quote as the cause inside one of ours."""
    return " ".join(str(error).split())[:limit]


def closest(key: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known key that `key` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(str(key)[:100], list(known), 1, cutoff)), None)


class Fields:
    """One JSON object, such as `loop_settings`."""

    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{name} is {brief(values)}. Set it to a JSON object.")
        self.name = name
        self.values = values

    def refuse(self, key: str, remedy: str) -> NoReturn:
        found = brief(self.values[key]) if key in self.values else "missing"
        raise ValueError(f"{self.name}.{key} is {found}. {remedy}")

    def allow_only(self, *keys: str, tolerated: Collection[str] = ()) -> None:
        for key, value in self.values.items():
            if key not in keys and key not in tolerated:
                meant = closest(key, keys)
                raise ValueError(
                    f"{self.name} has the unknown key {brief(key)} (set to {brief(value)}). "
                    + (f"Did you mean {meant!r}? " if meant else "Remove it. ")
                    + f"The keys are: {', '.join(keys)}."
                )

    def integer(self, key: str, lowest: int, highest: int, why: str = "") -> int:
        value = self.values.get(key, _REQUIRED)
        if not (is_integer(value) and lowest <= value <= highest):
            self.refuse(key, f"Set it to an integer from {lowest} to {highest}{why}.")
        return value

    def layer_range(self, num_layers: int) -> range:
        """`start` and `end`."""
        why = f" (the model has {num_layers} layers, counted from 0, and end is excluded)"
        start = self.integer("start", 0, num_layers - 1, why)
        return range(start, self.integer("end", start + 1, num_layers, why))

    def choice(self, key: str, choices: Sequence[T], default: T = _REQUIRED) -> T:
        value = self.values.get(key, default)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            spelt = (str(c).lower() if isinstance(c, bool) else repr(c) for c in choices)
            self.refuse(key, f"Set it to {' or '.join(spelt)}.")
        return value

    def layer_patterns(self, key: str) -> list[str]:
        """Names of layers, or regular expressions after `re:`."""
        patterns = self.values.get(key) or []
        if not isinstance(patterns, list) or not all(isinstance(p, str) for p in patterns):
            self.refuse(key, "Set it to a list of layer names.")
        for pattern in (p for p in patterns if p.startswith("re:")):
            try:
                re.compile(pattern[3:])
            except re.error as error:
                self.refuse(key, f"Correct the regular expression {brief(pattern)}: {error}.")
        return patterns

    def positive_number(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        is_number = is_integer(value) or isinstance(value, float)
        if not (is_number and 0 < value <= sys.float_info.max):
            self.refuse(key, "Set it to a finite number above 0.")
        return float(value)
