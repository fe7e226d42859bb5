"""Reads from a log which tuned paths a start chose."""

import re
from typing import NamedTuple


class Paths(NamedTuple):
    on: set[str]
    off: dict[str, str]  # each path's reason


def logged(log):
    """Fails unless the log has exactly one line that lists them."""
    (line,) = re.findall(r"Tuned paths on: (.*)\.", log)
    off = re.findall(r"Tuned path off: (.*?), because (.*)\.", log)
    return Paths(set(line.split(", ")) - {"none"}, dict(off))


def considered(log):
    """The paths that are on, or would be on a Hopper GPU."""
    on, off = logged(log)
    return on | off.keys()


def has_latent_cache(log):
    return any(path.startswith("latent cache") for path in logged(log).on)
