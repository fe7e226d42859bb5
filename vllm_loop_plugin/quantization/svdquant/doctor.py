"""The AWQ and SVDQuant kernels on made-up weights, for `vllm-loop doctor`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config

from vllm_loop_plugin.kernels.runtime.samples import seeded_bytes, seeded_normal
from vllm_loop_plugin.kernels.runtime.self_check import Case, Check
from vllm_loop_plugin.kernels.w4.svdquant.cases import cases
from vllm_loop_plugin.kernels.w4.svdquant.reference import INT4_GROUP, Weight
from vllm_loop_plugin.quantization.svdquant.awq import against_vllm

_DTYPE = torch.bfloat16
_N, _K, _RANK = 12288, 4096, 32  # as in a model of 9B parameters


def _awq(device: torch.device) -> Iterator[Case]:
    stored = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    config = get_quantization_config("awq").from_config(stored)
    with device:
        layer = RowParallelLinear(_K, _N, bias=False, params_dtype=_DTYPE, quant_config=config)
    for words in (layer.qweight.data.view(torch.uint8), layer.qzeros.data.view(torch.uint8)):
        words.copy_(seeded_bytes(device)(*words.shape))
    layer.scales.data.copy_(seeded_normal(device, _DTYPE)(*layer.scales.shape).abs() / 256)
    return against_vllm(layer, layer.quant_method)


def _svdquant(device: torch.device) -> Iterator[Case]:
    draw = seeded_normal(device, _DTYPE)
    codes = seeded_bytes(device, 0, 16)(_N, _K).view(torch.int8) - 8
    branch: dict[str, Any] = {"down": draw(_RANK, _K) / 64, "up": draw(_N, _RANK) / 8}
    weight = Weight(codes, draw(_N, _K // INT4_GROUP) / 256, smoothing=1 + draw(_K).abs(), **branch)
    return cases(weight, _DTYPE, functools.partial(torch.nn.functional.linear, weight=draw(_N, _K)))


def checks(device: torch.device) -> list[Check]:
    return [
        Check("AWQ linear", "vLLM's AWQ", functools.partial(_awq, device)),
        Check("SVDQuant linear", "cuBLAS on 16-bit weights", functools.partial(_svdquant, device)),
    ]
