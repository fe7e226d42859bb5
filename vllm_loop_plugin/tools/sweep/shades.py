"""The heat map's scale, which the terminal and the picture share."""

import math
from collections import defaultdict
from typing import NamedTuple

from vllm_loop_plugin.tools.sweep.statistics import Score


class Shade(NamedTuple):
    up_to: float  # the highest change in perplexity
    label: str
    mark: str  # for output without colours
    colour: str


_BETTER = Shade(0, "better", "*", "#2166ac")
SHADES = (
    _BETTER,
    Shade(0, "lower, maybe by chance", "-", "#a6cee3"),
    Shade(0.01, "up to +1%", ".", "#fff5d6"),
    Shade(0.03, "+3%", ":", "#fedf8f"),
    Shade(0.1, "+10%", "+", "#fdae61"),
    Shade(0.3, "+30%", "o", "#f46d43"),
    Shade(1, "+100%", "O", "#c5202a"),
    Shade(math.inf, "more", "#", "#67001f"),
)
HeatMap = dict[tuple[int, int], Shade]  # by start and end


def maps_of(scores: list[Score]) -> dict[tuple[int, float], HeatMap]:
    """A map for each number of passes and each scale."""
    maps: dict[tuple[int, float], HeatMap] = defaultdict(dict)
    for score in scores:
        start, end, passes, scale = score.repeat
        shade = next(each for each in SHADES[1:] if score.change <= each.up_to)
        maps[passes, scale][start, end] = _BETTER if score.is_better else shade
    return dict(sorted(maps.items(), key=lambda item: (item[0][0], -item[0][1])))
