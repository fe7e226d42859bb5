"""Packs a layer a few experts at a time, so that its temporaries stay small."""

from collections.abc import Callable, Sequence
from itertools import chain

from torch import Tensor

from vllm_loop_plugin.kernels.w4.experts.reference import Projection

_SLABS = 16


def _room_for(part: Tensor, source: Tensor | None, experts: int) -> Tensor:
    """The source's own memory, unless packing pads it."""
    if source is None or source[0].nbytes != part[0].nbytes:
        return part.new_empty(experts, *part.shape[1:])
    return source.data.flatten().view(part.dtype).view(experts, *part.shape[1:])


def pack_in_slabs(
    pack: Callable[..., Sequence[Projection]], *projections: Projection
) -> list[Projection]:
    """`pack(*projections)`, reusing their memory. Their tensors are left empty."""
    experts, sources = len(projections[0].codes), list(chain(*projections))
    size = -(-experts // _SLABS)
    targets: list[Tensor | None] = []

    def regroup(tensors: list) -> list[Projection]:
        fields = len(Projection._fields)
        return [Projection(*tensors[i : i + fields]) for i in range(0, len(tensors), fields)]

    for first in range(0, experts, size):
        slab = slice(first, first + size)
        parts = list(chain(*pack(*regroup([t if t is None else t[slab] for t in sources]))))
        targets = targets or [
            None if part is None else _room_for(part, source, experts)
            for part, source in zip(parts, sources, strict=True)
        ]
        for target, part in zip(targets, parts, strict=True):
            if target is not None and part is not None:
                target[slab] = part
    for source in sources:
        if source is not None:
            source.data = source.new_empty(0)
    return regroup(targets)
