"""How `few_tokens.cu` divides a layer between the SMs."""

from typing import NamedTuple

from vllm_loop_plugin.kernels.w4.fp4.cuda_source import Shape

# Within half an SM's shared memory, the next kernel can start to fetch its weights early.
_HALF_AN_SM = 113 * 1024
_OVER_HALF_AN_SM = 116 * 1024


class Schedule(NamedTuple):
    """How the work is divided; `few_tokens.cu` explains the names."""

    tokens: int
    warps_n: int
    warps_k: int
    split: int
    depth: int = 4
    stages: int = 3

    def shared_bytes(self, shape: Shape) -> int:
        warps, tile = self.warps_n * self.warps_k, 512 + 64 * 16 // shape.group
        inputs = self.tokens * (self.warps_k * self.depth * 32 + 16)
        sums = self.warps_k * self.tokens * (64 * self.warps_n + 4) * 4
        return max(self.stages * (warps * self.depth * tile + inputs), sums)

    def blocks(self, shape: Shape) -> int:
        return -(-shape.n // (64 * self.warps_n)) * self.split


def usable_processors(processors: int, split: int) -> int:
    """A cluster stays within a group of 16 or 18 SMs, so large ones leave SMs unused."""
    return processors if split <= 2 else processors * 6 // 7


def spread(shared_bytes: int, blocks: int, split: int, processors: int) -> int:
    """The shared memory to ask for, so that no two blocks of a single wave share an SM.

    Blocks that start early pair up on free SMs rather than join the kernel that is still running.
    """
    is_one_wave = blocks <= usable_processors(processors, split)
    return max(shared_bytes, _OVER_HALF_AN_SM) if is_one_wave else shared_bytes


def choose_schedule(shape: Shape, tokens: int, processors: int) -> Schedule:
    """One block to an SM, with as little work as that allows.

    Decoding takes almost as long as the memory does, so an SM with two blocks ends late.
    """

    def fits(schedule: Schedule) -> bool:
        is_narrow = schedule.warps_n == 1
        usable = processors if is_narrow else usable_processors(processors, schedule.split)
        has_work = shape.k >= 16 * schedule.depth * schedule.warps_k * schedule.split
        return schedule.blocks(shape) <= usable and (schedule.split == 1 or has_work)

    candidates = [
        Schedule(tokens, warps_n, warps_k, split)
        for split in (1, 2, 4, 8)
        for warps_n, warps_k in ((1, 8), (2, 4), (3, 4), (4, 2))
    ]
    many_waves = Schedule(tokens, warps_n=4, warps_k=2 if tokens < 32 else 1, split=1)
    best = min(filter(fits, candidates), key=lambda s: s.warps_n / s.split, default=many_waves)
    pairs = Schedule(tokens, warps_n=2, warps_k=4, split=2)
    if (best.warps_n, best.split) == (1, 1) and tokens >= 16 and fits(pairs):
        best = pairs  # as much work, and a block reads half of the tokens' inputs
    if best.warps_n > 1 and best.shared_bytes(shape) > _HALF_AN_SM:
        return best._replace(stages=2)
    return best
