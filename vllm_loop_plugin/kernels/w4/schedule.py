"""How `few_tokens.cu` divides a layer between the SMs."""

from collections.abc import Callable
from typing import NamedTuple

from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.w4.shape import Shape


class Schedule(NamedTuple):
    tokens: int  # the most of one launch, a multiple of 8
    warps_n: int  # a block's warps along the outputs
    warps_k: int  # and along the inputs
    split: int  # the blocks of a cluster, which divide the inputs
    depth: int = 4  # a warp's tiles in one stage of the copy pipeline
    stages: int = 3
    # Which of the two reductions in `sums.cuh`. Pushing saves 0.7 us, but needs more shared memory,
    # and is slower beyond 8 tokens.
    pushes: bool = False

    def shared_bytes(self, shape: Shape) -> int:
        warps = self.warps_n * self.warps_k
        tile = 512 + (128 if shape.row_major else 64 * 16 // shape.group)
        inputs = self.tokens * (self.warps_k * self.depth * 32 + 16)
        stages = self.stages * (warps * self.depth * tile + inputs)
        rows = self.warps_k * self.tokens
        if self.pushes:
            return stages + rows * (256 * self.warps_n + 32 * self.split)
        return max(stages, rows * (256 * self.warps_n + 16))

    def blocks(self, shape: Shape) -> int:
        return -(-shape.n // (64 * self.warps_n)) * self.split


def usable_sms(card: Card, split: int) -> int:
    """A cluster stays within a group of 16 or 18 SMs, so large ones leave SMs unused."""
    return card.sms if split <= 2 else card.sms * 6 // 7


def shared_bytes_for_one_block_per_sm(card: Card, blocks: int, split: int) -> int:
    """Over half of an SM's shared memory, if there is an SM for each block, and else nothing.

    Blocks that start early would otherwise double up on the SMs that the previous kernel leaves
    free, and those SMs would finish late.
    """
    return (card.shared_bytes + 5 * 1024) // 2 if blocks <= usable_sms(card, split) else 0


def choose_schedule(shape: Shape, tokens: int, card: Card, *, gated: bool = False) -> Schedule:
    """At most one block for each SM, with as little work for each block as that allows.

    Decoding takes almost as long as reading the weights, so an SM with two blocks finishes late.
    """

    def fits(schedule: Schedule) -> bool:
        is_narrow = schedule.warps_n == 1
        usable = card.sms if is_narrow else usable_sms(card, schedule.split)
        has_work = shape.k >= 16 * schedule.depth * schedule.warps_k * schedule.split
        return schedule.blocks(shape) <= usable and (schedule.split == 1 or has_work)

    # A gate needs pairs of warps.
    blocks = ((2, 4), (4, 2), (6, 2)) if gated else ((1, 8), (2, 4), (3, 4), (4, 2))
    candidates = [Schedule(tokens, *warps, split) for split in (1, 2, 4, 8) for warps in blocks]
    many_waves = Schedule(
        tokens, warps_n=4, warps_k=2 if tokens < 32 or shape.row_major else 1, split=1
    )
    best = min(filter(fits, candidates), key=lambda s: s.warps_n / s.split, default=many_waves)
    pairs = Schedule(tokens, warps_n=2, warps_k=4, split=2)
    if (best.warps_n, best.split) == (1, 1) and tokens >= 16 and fits(pairs):
        best = pairs  # as much work, and a block reads half of the tokens' inputs
    # Within half of an SM's shared memory, the next kernel can start to fetch its weights early.
    if best.warps_n > 1 and 2 * best.shared_bytes(shape) + 1024 > card.shared_bytes:
        return best._replace(stages=2)
    return best


def choose_schedule_without_clusters(
    shape: Shape, tokens: int, card: Card, shared_bytes: Callable[[Schedule], int], *, gated: bool
) -> Schedule:
    """The largest blocks that all run at once. A second wave of a few would idle the memory."""
    blocks = ((2, 4), (2, 2)) if gated else ((1, 8), (2, 4), (1, 4), (2, 2))
    candidates = (Schedule(tokens, *warps, 1, stages=n) for n in (3, 2) for warps in blocks)
    # An SM has 1 KiB more than a block may have, and keeps that much for each block. Another is for
    # the kernel's static variables.
    resident = {s: (card.shared_bytes + 1024) // (shared_bytes(s) + 2048) for s in candidates}
    at_once = (s for s, count in resident.items() if s.blocks(shape) <= count * card.sms)
    return next(at_once, max(resident, key=lambda s: resident[s] * s.warps_n * s.warps_k))
