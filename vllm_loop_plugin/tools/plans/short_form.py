"""The short form of a plan, such as `0:18,12:18@0.5,18:30`."""

import re

from vllm_loop_plugin.base.validation import short_repr

EXAMPLE = "0:18,12:18@0.5,18:30"
_SCALE = r"-?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_SLICE = re.compile(rf"\s*(\d{{1,9}})\s*:\s*(\d{{1,9}})\s*(?:@\s*({_SCALE})\s*)?")


def read_slices(text: str) -> list[list[float]]:
    """The `slices` of `loop_settings`."""
    slices: list[list[float]] = []
    for part in text.strip().removesuffix(",").split(","):
        if not (match := _SLICE.fullmatch(part)):
            raise ValueError(
                f"{short_repr(part)} is not START:END or START:END@SCALE. Write the plan like "
                f"{EXAMPLE}, with layers counted from 0 and each END excluded."
            )
        start, end, scale = match.groups()
        slices.append([int(start), int(end), *([float(scale)] if scale else [])])
    return slices
