"""Draws a loop plan as text: a row for each range of layers, a column for each stored layer."""

from collections.abc import Iterable, Iterator

LEGEND = "# first visit   + repeat: the same weights, a cache of its own"


def plan_rows(slices: Iterable[tuple[range, float]], num_stored: int) -> Iterator[str]:
    visited: set[int] = set()
    for layers, scale in slices:
        marks = "".join("+" if layer in visited else "#" for layer in layers)
        row = ("." * layers.start + marks).ljust(num_stored, ".")
        yield f"{row}  layers {layers[0]}-{layers[-1]}" + f", scale {scale:g}" * (scale != 1)
        visited.update(layers)
