"""Moves the decode steps of a loaded SenseNova-Loop, or of its MTP head, to the plugin's kernels.

Each of those kernels starts while the one before it still runs, and fetches its weights or its
cache meanwhile (programmatic dependent launch). One kernel of vLLM's would break that chain.
Prefill, and any layer that a kernel does not fit, run as in vLLM.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import CompilationMode, VllmConfig

from vllm_loop_plugin.base.contracts import find_lost_override
from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.families.sensenova.fused_step import find_fault
from vllm_loop_plugin.families.sensenova.steady_decode import has_whole_decode_graphs
from vllm_loop_plugin.kernels.runtime.support import why_no_cuda_kernels
from vllm_loop_plugin.quantization import unquantized
from vllm_loop_plugin.quantization.few_tokens import few_tokens_of

LINEAR, GATE = "16-bit linear kernels", "fused SiLU"
# Each path's attribute of a decoder layer, and its class. Only a GPU worker can import these.
_MIXERS = {
    "fused DeltaNet decode": ("linear_attn", "fused_deltanet:FusedDeltaNet"),
    "fused attention decode": ("self_attn", "fused_attention:FusedAttention"),
}
_LORA = "LoRA adds to each layer's output"
# How code written for one vLLM fails on another, or NVRTC on a new source.
_CHANGES = (ImportError, AttributeError, TypeError, ValueError, AssertionError, RuntimeError)


def use_decode_kernels(layers: nn.Module, others: list[nn.Module], vllm_config: VllmConfig) -> None:
    """`layers` are decoder layers or their visits, and `others` any further linear layers."""
    paths, why_not = tuned_paths(vllm_config), _why_no_kernels(vllm_config)
    if linears := _large_16_bit_layers(layers, *others):
        _use_streaming(linears, why_not, vllm_config)
    for mlp in dict.fromkeys(layer.mlp for layer in layers.children()):
        paths.choose(GATE, why_not or _guarded(_fuse_gate, mlp, vllm_config))
    for path, (attribute, class_name) in _MIXERS.items():
        if mixers := [getattr(m, attribute) for m in layers.children() if hasattr(m, attribute)]:
            paths.choose(path, why_not or _guarded(_fuse_mixers, mixers, class_name, vllm_config))


def _why_no_kernels(vllm_config: VllmConfig) -> str | None:
    return why_no_cuda_kernels(vllm_config) or first_reason(
        (vllm_config.model_config.dtype.itemsize != 2, "its kernels need a 16-bit --dtype"),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set"),
        (
            vllm_config.compilation_config.mode != CompilationMode.NONE,
            "the model is compiled by torch.compile",
        ),
    )


def _guarded(fuse: Callable[..., str | None], *arguments: Any) -> str | None:
    try:
        return fuse(*arguments)
    except _CHANGES as error:
        return f"it does not work here ({error!r})"


def _large_16_bit_layers(*models: nn.Module) -> list[Any]:
    """Leaves out `conv1d` and `in_proj_ba`, which the fused DeltaNet kernel computes itself."""
    layers = unquantized.unquantized_layers(*models)
    return [layer for layer in layers if not layer.prefix.endswith(("conv1d", "in_proj_ba"))]


def _use_streaming(layers: list[Any], why_not: str | None, vllm_config: VllmConfig) -> None:
    why_not = why_not or (vllm_config.lora_config and _LORA) or _other_backend(vllm_config)
    for layer in layers:
        tuned_paths(vllm_config).choose(LINEAR, why_not or _guarded(unquantized.take_over, layer))


def _other_backend(vllm_config: VllmConfig) -> str | None:
    backend = vllm_config.kernel_config.linear_backend
    return None if backend == "auto" else f"a flag asks for {backend}"


def _fuse_gate(mlp: Any, vllm_config: VllmConfig) -> str | None:
    """Returns why not, if it leaves the MLP as it is."""
    from vllm_loop_plugin.families.sensenova.fused_mlp import FusedMLP

    gate_up = mlp.gate_up_proj
    if why_not := _why_not_subclass(mlp, FusedMLP) or first_reason(
        (vllm_config.lora_config, _LORA),
        (not few_tokens_of(gate_up), "gate_up_proj is not on one of the plugin's kernels"),
    ):
        return why_not
    if not gate_up.quant_method.prepare_gate(gate_up):
        return "it needs gate_up_proj as one product, with a multiple of 128 outputs"
    mlp.__class__ = FusedMLP
    return None


def _why_not_subclass(module: nn.Module, fused: type) -> str | None:
    if type(module) is not fused.__base__:
        return f"vLLM built the layer as a {type(module).__name__}"
    return find_lost_override(fused)


def _fuse_mixers(mixers: list[Any], class_name: str, vllm_config: VllmConfig) -> str | None:
    """Turns all layers into the fused class, if it gives vLLM's result on a step of the first."""
    fused, first = pkgutil.resolve_name(f"{__package__}.{class_name}"), mixers[0]
    has_pieces = vllm_config.compilation_config.cudagraph_mode.has_piecewise_cudagraphs()
    if has_pieces and not has_whole_decode_graphs(vllm_config):
        return "decoding runs in piecewise CUDA graphs"
    if why_not := _why_not_subclass(first, fused):
        return why_not

    def try_fused() -> str | None:
        for mixer in mixers:
            mixer.__class__, mixer.most_tokens = fused, 1 + vllm_config.num_speculative_tokens
        reasons = (mixer.why_not(vllm_config) for mixer in mixers)
        return next(filter(None, reasons), None) or find_fault(first, vllm_config)

    why_not = _guarded(try_fused)
    for mixer in mixers if why_not else ():
        mixer.__class__ = fused.__base__
    return why_not


def use_kernel_for_head_copy(head: Any, vllm_config: VllmConfig) -> None:
    """`head` is a draft's NVFP4 copy of the LM head."""

    def take_over() -> str | None:
        from vllm_loop_plugin.quantization.fp4 import head_copy

        return head_copy.take_over(head)

    why_not = _why_no_kernels(vllm_config) or _other_backend(vllm_config) or _guarded(take_over)
    tuned_paths(vllm_config).choose("the plugin's kernel for the draft head", why_not)
