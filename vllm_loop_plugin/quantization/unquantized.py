"""Unquantized layers on the plugin's few-token kernel, which outruns cuBLAS up to 16 tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_loop_plugin.base.contracts import find_lost_override
from vllm_loop_plugin.kernels.dense import streaming
from vllm_loop_plugin.kernels.fusion import GATED, NO_FUSION
from vllm_loop_plugin.quantization.few_tokens import FewTokenMethod


class _Streaming(FewTokenMethod):
    """The weight stays as vLLM loaded it, and more tokens go to vLLM's method."""

    few_tokens = streaming.VARIANTS[-1]

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        is_plain = bias is None and x.dim() == 2 and not torch.compiler.is_compiling()
        if is_plain and 0 < len(x) <= self.few_tokens:
            return streaming.linear(x, layer.weight)
        return super().apply(layer, x, bias)

    def prepare_gate(self, layer: Any) -> bool:
        streaming.compile_kernels(layer.weight, GATED)
        return True

    def apply_gated(self, layer: Any, x: Tensor) -> Tensor:
        return streaming.linear(x, layer.weight, GATED)


class StreamingLinearMethod(_Streaming, UnquantizedLinearMethod):
    pass


class StreamingHeadMethod(_Streaming, UnquantizedEmbeddingMethod):
    pass


METHODS = {
    UnquantizedLinearMethod: StreamingLinearMethod,
    UnquantizedEmbeddingMethod: StreamingHeadMethod,
}


def is_unquantized(layer: Any) -> bool:
    return isinstance(layer.quant_method, tuple(METHODS))


def unquantized_layers(*models: nn.Module) -> list[Any]:
    """The linear layers and LM heads that are still on vLLM's own method."""
    modules = (module for model in models for module in model.modules())
    layers = (
        module for module in modules if isinstance(module, LinearBase | VocabParallelEmbedding)
    )
    return [each for each in layers if type(each.quant_method) in METHODS]


def take_over(layer: Any) -> str | None:
    """Call it after loading. Returns why not, if it leaves the layer on vLLM's method."""
    method = METHODS[type(layer.quant_method)]
    if not streaming.fits(layer.weight):
        return "they need a multiple of 16 outputs and of 8 inputs"
    if fault := find_lost_override(method):
        return fault
    streaming.compile_kernels(layer.weight, NO_FUSION)
    layer.quant_method = method()
    return None
