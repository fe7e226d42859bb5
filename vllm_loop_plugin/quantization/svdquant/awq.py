"""Ordinary AWQ layers on the kernels for Nunchaku's AWQ, which decode faster than vLLM's."""

import copy
import functools
import statistics
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_loop_plugin.base import compat, patches
from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.base.contracts import find_lost_override
from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.kernels.w4.svdquant import layout
from vllm_loop_plugin.kernels.w4.svdquant.cases import cases
from vllm_loop_plugin.kernels.w4.svdquant.linear import (
    compile_gate,
    compile_kernels,
    gated_linear,
    svdquant_linear,
)
from vllm_loop_plugin.kernels.w4.svdquant.reference import INT4_GROUP, Weight, from_nibbles
from vllm_loop_plugin.quantization.backends import current_context
from vllm_loop_plugin.quantization.exclusions import quant_method
from vllm_loop_plugin.quantization.few_tokens import FewTokenMethod
from vllm_loop_plugin.quantization.linear import set_parameters

_PATH = "AWQ kernels"


def _unpack(words: Tensor) -> Tensor:
    """int32 [rows, N / 8] -> int8 [N, rows]. A word has its four even outputs first."""
    nibbles = from_nibbles(words, is_signed=False)
    return nibbles.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Weight:
    """A zero point becomes an offset, and a group becomes several of the kernels' size."""
    parts = len(qweight) // len(scales) // INT4_GROUP
    zeros, scales = (each.repeat_interleave(parts, 1) for each in (_unpack(qzeros), scales.T))
    return Weight(_unpack(qweight), scales, offsets=-zeros * scales)


def against_vllm(
    layer: Any, upstream: Any, *, one_block_per_sm: bool = False
) -> Iterator[self_check.Case]:
    """For a layer that is loaded but not yet processed. vLLM's method gets a copy of it."""
    weight = read_awq(layer.qweight.data, layer.qzeros.data, layer.scales.data)
    theirs, method = copy.copy(layer), copy.copy(upstream)
    theirs._parameters = {name: _duplicate(p) for name, p in layer._parameters.items()}
    theirs._buffers = dict(layer._buffers)
    if hasattr(method, "kernel"):
        method.kernel = copy.copy(method.kernel)
    method.process_weights_after_loading(theirs)
    rival = functools.partial(method.apply, theirs)
    return cases(weight, weight.scales.dtype, rival, one_block_per_sm=one_block_per_sm)


def _duplicate(parameter: Any) -> Any:
    """vLLM's parameters are of classes of its own, whose attributes its methods read."""
    if parameter is None:
        return None
    duplicate = Tensor._make_subclass(type(parameter), parameter.data.clone())
    vars(duplicate).update(vars(parameter))
    return duplicate


class AwqLinearMethod(FewTokenMethod, LinearMethodBase):
    """One for each layer. vLLM's method creates and loads the layer, and is the fallback."""

    def __init__(self, upstream: Any) -> None:
        self._upstream = upstream
        self._vllm_config = get_current_vllm_config()

    @override
    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self._upstream.create_weights(*args, **kwargs)

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        weight = read_awq(layer.qweight.data, layer.qzeros.data, layer.scales.data)
        dtype = weight.scales.dtype
        self._spec = layout.spec_of(weight, dtype, one_block_per_sm=self.one_block_per_sm)
        if why_not := self._find_fault(layer, weight):
            tuned_paths(self._vllm_config).choose(_PATH, why_not)
            add_to_compile_key(self._vllm_config, f"upstream AWQ for {self._spec}")
            self._upstream.process_weights_after_loading(layer)
            return
        packed = layout.pack(weight, dtype)
        # vLLM offloads a parameter, and finds a layer's device, by the name that it had.
        set_parameters(layer, qweight=packed.codes, scales=packed.scales)
        del layer.qzeros
        self.few_tokens = layout.MOST_TOKENS
        tuned_paths(self._vllm_config).choose(_PATH)

    def _find_fault(self, layer: Any, weight: Weight) -> str | None:
        device = weight.codes.device
        try:
            compile_kernels(self._spec, device, batch_invariant=False)
        except (ImportError, RuntimeError) as error:  # NVRTC may be missing
            return f"they do not work here ({error})"
        if platform_card().is_tuned:
            return None
        own = functools.partial(
            against_vllm, layer, self._upstream, one_block_per_sm=self.one_block_per_sm
        )
        verdict = self_check.verdict("awq_linear", self._spec, own, device)
        if verdict.fault:
            return verdict.fault
        # The two keep the weights in different layouts, so one of them takes all sizes.
        speedup = statistics.geometric_mean(each.speedup for each in verdict.measurements)
        return None if speedup >= 1 else f"they have {speedup:.2f}x of vLLM's speed on this GPU"

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.few_tokens:
            return self._upstream.apply(layer, x, bias)
        weight = (self._spec.n, layer.qweight, layer.scales)
        return svdquant_linear(x, *weight, bias=bias, one_block_per_sm=self.one_block_per_sm)

    def prepare_gate(self, layer: Any) -> bool:
        return compile_gate(self._spec, layer.input_size_per_partition, layer.qweight.device)

    def apply_gated(self, layer: Any, x: Tensor) -> Tensor:
        return gated_linear(x, layout.Packed(layer.qweight, layer.scales), self._spec)


def take_over_awq_layers(model: nn.Module, vllm_config: Any) -> None:
    """Call it before loading. It replaces vLLM's kernels only where that measured faster."""
    config = vllm_config.model_config
    if "awq" not in str(config.quantization) and quant_method(config.hf_config) != "awq":
        return
    linear = (layer for layer in model.modules() if isinstance(layer, LinearBase | ParallelLMHead))
    layers = [layer for layer in linear if hasattr(layer, "qweight")]
    if not layers:
        tuned_paths(vllm_config).choose(_PATH, "vLLM built no layer with AWQ's `qweight`")
    for layer in layers:
        if why_not := _why_not(layer, vllm_config):
            tuned_paths(vllm_config).choose(_PATH, why_not)
        else:
            layer.quant_method = AwqLinearMethod(layer.quant_method)
            patches.reload_layerwise(vllm_config)


def _why_not(layer: Any, vllm_config: Any) -> str | None:
    context = current_context("mixed_precision", layer.params_dtype)
    if reason := context.why_not_plugin_kernels(context.linear_backend):
        return reason
    direct = compat.asks_for_direct_reload(vllm_config)
    return find_lost_override(AwqLinearMethod) or first_reason(
        (direct, f"{direct} needs the checkpoint's layout"),
        (not _has_the_checkpoints_layout(layer), "they need zero points and groups of 64 or more"),
    )


def _has_the_checkpoints_layout(layer: Any) -> bool:
    """Whether vLLM loads the tensors as `read_awq` takes them, whichever method it has chosen."""
    config = getattr(layer.quant_method, "quant_config", None)
    group = getattr(config, "group_size", -1)
    if not getattr(config, "zero_point", False) or group % INT4_GROUP:
        return False
    k, n = layer.input_size_per_partition, layer.output_size_per_partition
    shapes = {"qweight": (k, n // 8), "qzeros": (k // group, n // 8), "scales": (k // group, n)}
    return all(
        getattr(getattr(layer, name, None), "shape", None) == s for name, s in shapes.items()
    )
