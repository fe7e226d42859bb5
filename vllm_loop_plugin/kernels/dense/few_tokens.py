"""Schedules and launches `few_tokens.cu`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fusion import NO_FUSION, Fusion
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Defines, Program, defines

MOST_TOKENS = 48  # every block reads all tokens, so from 64 on cuBLAS is as fast
MOST_STAGED_TOKENS = 4
_BLOCKS = 128  # about one for each SM


class Schedule(NamedTuple):
    """Inputs go straight to registers, which has the least latency, or are staged in shared memory.

    Staging leaves the registers to the weights: rows may be longer, and two blocks fit on an SM.
    """

    staged: bool
    tokens: int  # that a block takes at a time
    warps: int
    tiles: int  # of 8 outputs, in a block


def most_tokens(n: int, k: int, *, gated: bool = False) -> int:
    """How many tokens the kernel takes for `n` outputs and `k` inputs. Registers limit `k`."""
    if n % 8 == 0 and k % 128 == 0 and k <= 3072:
        return MOST_TOKENS
    return MOST_STAGED_TOKENS if n % 8 == 0 and k % 32 == 0 and k * (1 + gated) <= 6400 else 0


@functools.cache
def choose_schedule(n: int, k: int, tokens: int, *, gated: bool) -> Schedule:
    if tokens > (most := most_tokens(n, k, gated=gated)):
        raise ValueError(f"A {n} x {k} layer takes at most {most} tokens here, not {tokens}.")
    needs_registers = k > 2048 and n > 8 * _BLOCKS  # long rows, and several blocks for each SM
    if most == MOST_STAGED_TOKENS or (tokens <= MOST_STAGED_TOKENS and needs_registers):
        return Schedule(staged=True, tokens=MOST_STAGED_TOKENS, warps=10, tiles=1)
    tiles = max(t for t in (1, 2, 3, 4) if n % (8 * t) == 0 and (t == 1 or n >= 8 * t * _BLOCKS))
    warps = 8 if k % 256 == 0 else 4
    return Schedule(staged=False, tokens=8 if tokens <= 8 else 16, warps=warps, tiles=tiles)


@functools.cache
def program(schedule: Schedule, fusion: Defines, card: Card, *, k: int, **layer: int) -> Program:
    macros = defines(k=k, **layer, **schedule._asdict(), most_tokens=MOST_TOKENS, bf16=True)
    sizes = 32 * schedule.warps, schedule.staged * schedule.tokens * (2 * k + 64)
    return Program("kernels/dense/few_tokens.cu", "dense_few_tokens", card, macros + fusion, *sizes)


def linear(
    x: Tensor, weight: Tensor, fusion: Fusion = NO_FUSION, dtype: torch.dtype | None = None
) -> Tensor:
    """See `reference`. The weight is contiguous, and rows of `x` start at multiples of 16 bytes."""
    (tokens, k), n = x.shape, len(weight) // (1 + fusion.gated)
    y = x.new_empty(tokens, n, dtype=dtype)
    schedule = choose_schedule(n, k, tokens, gated=fusion.gated)
    layer = {"n": n, "k": k, "x_stride": x.stride(0) // 8, "fp32_out": dtype == torch.float32}
    gemm = program(schedule, fusion.defines(), card_of(x.device), **layer)
    gemm.launch(n // (8 * schedule.tiles), y, x, weight, tokens, fusion.struct())
    return y
