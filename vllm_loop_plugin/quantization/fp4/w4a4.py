"""An FP4 linear layer on FP4 tensor cores, with vLLM's kernel and FP4 inputs.

A few tokens run on the plugin's kernel instead, with 16-bit inputs, from the same weights.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fusion import GATED, NO_FUSION, Fusion
from vllm_loop_plugin.kernels.runtime.card import card_of
from vllm_loop_plugin.kernels.runtime.ops import aligned, custom_op
from vllm_loop_plugin.kernels.runtime.program import load
from vllm_loop_plugin.kernels.runtime.self_check import Case
from vllm_loop_plugin.kernels.w4.fp4 import blackwell_layout, cases, few_tokens, humming_layout
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP, Fp4Weight
from vllm_loop_plugin.kernels.w4.shape import Shape
from vllm_loop_plugin.quantization.linear import set_parameters

_layers: weakref.WeakValueDictionary[int, "W4A4"] = weakref.WeakValueDictionary()


@custom_op(fake=lambda x, handle, outputs, bias: x.new_empty(*x.shape[:-1], outputs))
def w4a4_linear(x: Tensor, handle: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
    """Picks the kernel at run time, since one `torch.compile` graph serves all numbers of tokens.

    `handle` is a tensor, so that a graph cached on disk does not keep an earlier process's value.
    """
    own, rows = _layers[int(handle)], x.reshape(-1, x.shape[-1])
    multiply = own.with_16_bit_inputs if 0 < len(rows) <= own.few_tokens else own.in_vllm
    return multiply(rows, bias).view(*x.shape[:-1], outputs)


class W4A4:
    """Hands a layer to vLLM as if it had come from compressed-tensors."""

    few_tokens = 0

    def __init__(
        self,
        layer: Any,
        weight: Fp4Weight,
        input_scale: float,
        widths: list[int],
        dtype: torch.dtype,
    ) -> None:
        from vllm.model_executor.layers.quantization.compressed_tensors import schemes

        if weight.group == NVFP4_GROUP:
            weight = humming_layout.with_plain_scales(weight, dtype)
        layer.logical_widths, layer.params_dtype = widths, dtype
        layer.output_size_per_partition, layer.input_size_per_partition = weight.shape
        set_parameters(
            layer, weight_packed=weight.codes.clone(), weight_scale=weight.scales.clone()
        )
        if weight.group == NVFP4_GROUP:
            set_parameters(
                layer,
                weight_scale=layer.weight_scale.data.view(torch.float8_e4m3fn),
                weight_global_scale=1 / weight.factors[:1],
                input_global_scale=weight.factors.new_tensor([1 / input_scale]),
            )
            self._scheme = schemes.CompressedTensorsW4A4Fp4()
        else:
            self._scheme = schemes.CompressedTensorsW4A4Mxfp4()
        self._scheme.process_weights_after_loading(layer)
        set_parameters(layer, factors=weight.factors)
        self._layer, self.shape = layer, Shape(*weight.shape, weight.group, dtype, row_major=True)
        self._handle, _layers[id(self)] = torch.tensor(id(self), device="cpu"), self
        self.why_unreadable = blackwell_layout.why_unreadable(weight, dtype)
        if not (
            self.why_unreadable or blackwell_layout.holds(layer.weight, layer.weight_scale, weight)
        ):
            self.why_unreadable = "vLLM's W4A4 kernel keeps its weights in a layout of its own"

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self.few_tokens:  # a compiler can then fuse the inputs' quantization
            return self.in_vllm(x, bias)
        return w4a4_linear(x, self._handle, self.shape.n, bias)

    def in_vllm(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._scheme.apply_weights(self._layer, x, bias)

    def with_16_bit_inputs(
        self, x: Tensor, bias: Tensor | None = None, fusion: Fusion = NO_FUSION
    ) -> Tensor:
        weight = (self._layer.weight, self._layer.weight_scale, self._layer.factors)
        return few_tokens.multiply(aligned(x), weight, self.shape, bias, fusion)

    def compile_kernels(self, *, gated: bool = False) -> None:
        fusion = (GATED if gated else NO_FUSION).defines()
        card = card_of(self._layer.factors.device)
        load(few_tokens.programs(self.shape, fusion, card, one_block_per_sm=False))

    def cases(self, weight: Fp4Weight) -> Iterator[Case]:
        against = functools.partial(cases.cases, weight, self.shape.dtype, cases.FEW_TOKENS)
        return against(self.with_16_bit_inputs, self.in_vllm)
