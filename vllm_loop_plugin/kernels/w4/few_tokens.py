"""Builds `few_tokens.cu` from a weight decoder, a schedule, and any prologue and epilogue."""

from collections.abc import Callable, Mapping

from vllm_loop_plugin.kernels.fusion import is_normed
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Defines, Program, defines
from vllm_loop_plugin.kernels.w4.schedule import Schedule

# The constants of a plain FP4 layer. Other formats override some.
_DEFAULTS: dict[str, int | str] = {
    "integer": False,
    "early_factors": False,  # apply the decoder's factors before the low-rank correction
    "one_factor": False,  # all outputs share their factor
    "smooths": False,  # divide the inputs by a smoothing vector
    "rank": 0,  # this and the next two are explained in svdquant/low_rank.cuh
    "slices": 1,
    "producers": 0,
    "row": "K",  # the length of a row of x
    "resident": 0,  # the blocks that an SM must have registers for; 0 leaves it to the compiler
}


def program(
    constants: Mapping[str, int | str],
    schedule: Schedule,
    fusion: Defines,
    card: Card,
    shared_bytes: Callable[[Schedule], int],
    reserved_bytes: int = 0,
) -> Program:
    """`reserved_bytes` keep a block alone on its SM, which leaves room for `Schedule.pushes`."""
    if not constants["bf16"] and is_normed(fusion):
        raise ValueError("A fused RMSNorm could overflow in FP16. Use BF16, or a separate norm.")
    if reserved_bytes and schedule.tokens == 8 and schedule.split > 1 and not is_normed(fusion):
        schedule = schedule._replace(pushes=True)
    macros = defines(**{**_DEFAULTS, **constants, **schedule._asdict()}) + fusion
    threads = 32 * schedule.warps_n * schedule.warps_k
    sizes = threads, max(shared_bytes(schedule), reserved_bytes)
    source = "kernels/w4/few_tokens.cu"
    return Program(source, "w4_few_tokens", card, macros, *sizes)
