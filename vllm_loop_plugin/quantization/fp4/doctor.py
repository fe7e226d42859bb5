"""The FP4 kernels on made-up weights, for `vllm-loop doctor`."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from vllm_loop_plugin.kernels.runtime.card import card_of
from vllm_loop_plugin.kernels.runtime.self_check import Case, Check
from vllm_loop_plugin.kernels.w4.experts import cases as expert_cases
from vllm_loop_plugin.kernels.w4.experts import humming
from vllm_loop_plugin.kernels.w4.experts.reference import Activation, Experts, Projection
from vllm_loop_plugin.kernels.w4.fp4 import cases, humming_layout
from vllm_loop_plugin.kernels.w4.fp4.reference import MXFP4_GROUP, NVFP4_GROUP, sample_weight
from vllm_loop_plugin.kernels.w4.fp8.reference import row_exponents
from vllm_loop_plugin.quantization.fp4.w4a4 import W4A4

_DTYPE = torch.bfloat16
_LINEAR = (12288, 4096)  # outputs and inputs, as in a model of 9B parameters
_EXPERTS, _TOP_K, _HIDDEN, _WIDTH = 32, 8, 2048, 768


def _linear(group: int, device: torch.device, *, fp8: bool = False) -> Iterator[Case]:
    weight, has_wgmma = sample_weight(*_LINEAR, group, device), card_of(device).has("wgmma")
    exponents = row_exponents(humming_layout.with_plain_scales(weight, _DTYPE)) if fp8 else None
    in_16_bits = (*cases.FEW_TOKENS, 64, 256) if has_wgmma else cases.FEW_TOKENS
    sizes = cases.FP8_TOKENS if fp8 else in_16_bits
    packed = humming_layout.pack(weight, _DTYPE)
    return cases.against_humming(weight, packed, _DTYPE, sizes, exponents)


def _w4a4(group: int, device: torch.device) -> Iterator[Case]:
    weight = sample_weight(*_LINEAR, group, device)
    layer = W4A4(nn.Module(), weight, 1 / 448, [_LINEAR[0]], _DTYPE)
    if layer.why_unreadable:
        raise RuntimeError(f"a start leaves it out, because {layer.why_unreadable}")
    return layer.cases(weight)


def _experts(group: int, device: torch.device, *, fp8: bool = False) -> Iterator[Case]:
    def projection(n: int, k: int, parts: int) -> Projection:
        weight = sample_weight(_EXPERTS * n, k, group, device)
        stacks = (tensor.unflatten(0, (_EXPERTS, n)).clone() for tensor in vars(weight).values())
        codes, scales, factors = stacks
        return Projection(codes, scales, factors[:, :parts].contiguous(), None)

    both = projection(2 * _WIDTH, _HIDDEN, 2), projection(_HIDDEN, _WIDTH, 1)
    plain = Experts(*both, Activation(), _HIDDEN, _WIDTH, group)
    trials = [
        expert_cases.trial(plain, _DTYPE, tokens, _TOP_K, spread=True, rounds=fp8)
        for tokens in ((2048,) if fp8 else expert_cases.FEW_TOKENS)
    ]
    packed = humming.pack(plain, _DTYPE, for_fp8=fp8)
    return expert_cases.against_humming(trials, packed, humming_layout.new_locks(device))


def checks(device: torch.device) -> list[Check]:
    card, in_16_bits = card_of(device), "Humming in 16 bits"
    kinds: list[tuple[bool, str, str, Callable[..., Iterator[Case]]]] = [
        (True, "linear", "Humming", _linear),
        (card.has("fp8"), "linear, FP8 products", in_16_bits, functools.partial(_linear, fp8=True)),
        (card.has("fp4"), "linear of a W4A4 layer", "vLLM's W4A4", _w4a4),
        (True, "experts", "Humming", _experts),
        (
            card.has("wgmma"),
            "experts, FP8 products",
            in_16_bits,
            functools.partial(_experts, fp8=True),
        ),
    ]
    return [
        Check(f"{name} {kind}", rival, functools.partial(make, group, device))
        for name, group in (("NVFP4", NVFP4_GROUP), ("MXFP4", MXFP4_GROUP))
        for applies, kind, rival, make in kinds
        if applies
    ]
