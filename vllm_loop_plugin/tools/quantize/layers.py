"""Quantizes the linear modules of one stored layer, and packs them into checkpoint tensors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight
from vllm_loop_plugin.tools.quantize.statistics import InputStats
from vllm_loop_plugin.tools.quantize.targets.base import Target

# Gated DeltaNet's gates have one output per head, so a low-rank correction would outweigh them.
_GATES = ("in_proj_a", "in_proj_b")


@dataclass
class QuantizedLayer:
    """Names are relative to the layer."""

    tensors: dict[str, Tensor]  # the quantized modules' packed tensors, on the CPU
    quantized: list[str]
    unquantized: list[str]
    weights: int = 0
    bits: int = 0  # without the layout's padding and copies


def quantize_layer(
    layer: nn.Module, inputs: list[InputStats], target: Target, dtype: torch.dtype
) -> QuantizedLayer:
    """Quantizes modules with a common input as one matrix, so that vLLM can run one fused GEMM."""
    result = QuantizedLayer({}, [], [])
    linears = {name: m for name, m in layer.named_modules() if isinstance(m, nn.Linear)}
    while inputs:
        shared = inputs.pop()  # popping frees each Hessian after its use
        names = [name for name in shared.consumers if not name.endswith(_GATES)]
        if not all(target.holds(*linears[name].weight.shape) for name in names):
            names = []
        result.quantized += names
        result.unquantized += [name for name in shared.consumers if name not in names]
        if not names:
            continue
        matrix, hessian = torch.cat([linears[name].weight for name in names]), shared.hessian()
        if not hessian.sum().isfinite():
            raise ValueError(f"The inputs of {names[0]} overflow. Check the model's weights.")
        weight = target.fit(matrix, hessian, dtype)
        _add(result, weight, {name: linears[name] for name in names}, target, dtype)
    return result


def _add(
    result: QuantizedLayer,
    weight: Weight,
    parts: dict[str, nn.Linear],
    target: Target,
    dtype: torch.dtype,
) -> None:
    extras = (weight.scales, weight.offsets, weight.smoothing, weight.down, weight.up)
    result.weights += weight.codes.numel()
    result.bits += 4 * weight.codes.numel() + sum(8 * t.nbytes for t in extras if t is not None)
    start = 0
    for name, linear in parts.items():
        rows, start = slice(start, start + linear.out_features), start + linear.out_features
        bias = None if linear.bias is None else linear.bias.to(dtype)
        for kind, tensor in target.pack(replace(weight.rows(rows), bias=bias)).items():
            result.tensors[f"{name}.{kind}"] = tensor.cpu()
