"""SenseNova-Loop's kernels at its published sizes, for `vllm-loop doctor`."""

import functools
from collections.abc import Iterator

import torch

from vllm_loop_plugin.families.sensenova.kernels.deltanet import cases as deltanet
from vllm_loop_plugin.families.sensenova.kernels.routing import cases as routing
from vllm_loop_plugin.families.sensenova.kernels.routing import one_pass
from vllm_loop_plugin.kernels.dense import streaming
from vllm_loop_plugin.kernels.runtime.card import card_of
from vllm_loop_plugin.kernels.runtime.samples import seeded_normal
from vllm_loop_plugin.kernels.runtime.self_check import Case, Check, stateless_case

_DTYPE, _HIDDEN = torch.bfloat16, 4096
_STREAMS, _ROWS, _ITERATIONS = 2, 8, 20
_HEADS = (16, 32)  # of DeltaNet's keys and values


def _16_bit_linear(device: torch.device) -> Iterator[Case]:
    draw = seeded_normal(device, _DTYPE)
    weight = draw(3 * _HIDDEN, _HIDDEN)
    ours, cublas = (
        functools.partial(linear, weight=weight)
        for linear in (streaming.linear, torch.nn.functional.linear)
    )
    return (
        stateless_case(draw(n, _HIDDEN), ours, cublas, cublas) for n in (1, *streaming.VARIANTS)
    )


def checks(device: torch.device) -> list[Check]:
    card = card_of(device)
    route = functools.partial(routing.cases, _STREAMS, _ROWS, _HIDDEN, _ITERATIONS, _DTYPE, device)
    decode = functools.partial(deltanet.cases, *_HEADS, _HIDDEN, _DTYPE, device)
    found = [
        Check("DeltaNet decode", "vLLM's four kernels", decode),
        Check("Routers", "PyTorch", functools.partial(route, in_one_pass=False)),
    ]
    if one_pass.fits_card(_HIDDEN, _ROWS, card):
        in_one_pass = functools.partial(route, in_one_pass=True)
        found.append(Check("Routers in one pass", "the plugin's two launches", in_one_pass))
    if card.is_tuned:
        found.append(Check("16-bit linear", "cuBLAS", functools.partial(_16_bit_linear, device)))
    return found
