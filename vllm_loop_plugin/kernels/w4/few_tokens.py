"""Builds `few_tokens.cu` from a weight decoder, a schedule, and any prologue and epilogue."""

from collections.abc import Mapping

from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Defines, Program, defines
from vllm_loop_plugin.kernels.w4.schedule import Schedule

# The constants of a plain FP4 layer. Other formats override some.
_DEFAULTS: dict[str, int | str] = {
    "decoder": "Fp4Decoder",
    "integer": False,
    "early_factors": False,  # apply the decoder's factors before the low-rank correction
    "smooths": False,  # divide the inputs by a smoothing vector
    "rank": 0,  # this and the next two are explained in svdquant/low_rank.cuh
    "slices": 1,
    "producers": 0,
    "row": "K",  # the length of a row of x
    "resident": 0,  # the blocks that an SM must have registers for; 0 leaves it to the compiler
}


def program(
    constants: Mapping[str, int | str], schedule: Schedule, fusion: Defines, card: Card, shared: int
) -> Program:
    if not constants["bf16"] and defines(normed=True)[0] in fusion:
        raise ValueError("A fused RMSNorm could overflow in FP16. Use BF16, or a separate norm.")
    macros = defines(**{**_DEFAULTS, **constants, **schedule._asdict()}) + fusion
    threads = 32 * schedule.warps_n * schedule.warps_k
    return Program("kernels/w4/few_tokens.cu", "w4_few_tokens", card, macros, threads, shared)
