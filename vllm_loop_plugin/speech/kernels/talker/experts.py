"""Launches the experts' kernels, with the arguments of `reference.experts`."""

import math

import torch
from torch import Tensor
from triton import next_power_of_2

from vllm_loop_plugin.kernels.fusion import Norm
from vllm_loop_plugin.kernels.runtime.ops import pdl_options
from vllm_loop_plugin.speech.kernels.talker import triton_experts
from vllm_loop_plugin.speech.kernels.talker.reference import Experts

_BLOCK = 2  # outputs in a program: with one token, only many small programs fill the GPU


def fits(weights: Experts) -> bool:
    count, hidden, inner = weights.down.shape
    is_whole = inner % 16 == 0 and weights.shared_down.shape[1] % inner == 0
    return is_whole and count.bit_count() == hidden.bit_count() == 1 and 16 <= hidden <= 2048


def experts(x: Tensor, norm: Norm, logits: Tensor, weights: Experts) -> Tensor:
    """All tensors are contiguous, and `logits` is FP32."""
    rows, (count, hidden, inner) = len(x), weights.down.shape
    places = weights.top_k + weights.shared_down.shape[1] // inner
    gated, out = x.new_empty(rows, places, inner), torch.empty_like(x)
    chosen = x.new_empty(rows, places, dtype=torch.int32)
    common = {"HIDDEN": hidden, "INNER": inner, "TOP_K": weights.top_k, "PLACES": places}
    common |= pdl_options(x.device)
    triton_experts.expand[inner // _BLOCK, places, rows](
        gated, chosen, x, norm[0], logits,
        weights.gate_up, weights.shared_gate_up, weights.shared_gate, norm[1],
        EXPERTS=count, BLOCK=_BLOCK, num_warps=1, **common,
    )  # fmt: skip
    triton_experts.contract[hidden // _BLOCK, rows](
        out, gated, chosen, x, weights.down, weights.shared_down,
        BLOCK=_BLOCK, BLOCK_PLACES=next_power_of_2(places),
        BLOCK_INNER=math.gcd(inner, 128), num_warps=4, **common,
    )  # fmt: skip
    return out
