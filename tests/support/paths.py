"""Reads from a log which tuned paths a start chose."""

import re
from typing import NamedTuple

DECODE_KERNELS = {"fused DeltaNet decode", "fused attention decode", "fused SiLU"}
LINEAR_16_BIT = "16-bit linear kernels"
# What SenseNova-Loop has on in every format, on a Hopper GPU.
SENSENOVA = {"fused routers", "one-pass routing of long prompts", "steady decode", *DECODE_KERNELS}
# What the published families have on with 16-bit weights, on a Hopper GPU.
RAVEN = {"fused norms", "fused RoPE", "fused attention decode", "fused SiLU", LINEAR_16_BIT}
FUSED_LLAMA = RAVEN | {"fused decode steps"}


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
