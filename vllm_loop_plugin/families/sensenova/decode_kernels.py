"""Moves the decode steps of a loaded SenseNova-Loop, or of its MTP head, to the plugin's kernels.

Prefill, and any layer that a kernel does not fit, run as in vLLM.
"""

import pkgutil
from typing import Any

from torch import nn
from vllm.config import CompilationMode, VllmConfig

from vllm_loop_plugin.base.contracts import find_lost_override
from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.kernels.runtime.samples import seeded_normal
from vllm_loop_plugin.loop.fused import choice, step
from vllm_loop_plugin.loop.fused.choice import guarded
from vllm_loop_plugin.quantization import unquantized

# Each path's attribute of a decoder layer, its class, and whether its kernel is portable. Only a
# GPU worker can import these classes.
_MIXERS = {
    "fused DeltaNet decode": ("linear_attn", "fused_deltanet:FusedDeltaNet", True),
    choice.ATTENTION: ("self_attn", "fused_attention:FusedAttention", False),
}


def use_decode_kernels(layers: nn.Module, others: list[nn.Module], vllm_config: VllmConfig) -> None:
    """`layers` are decoder layers or their visits, and `others` any further linear layers."""
    paths, why_not = tuned_paths(vllm_config), _why_no_kernels(vllm_config, portable=True)
    use_kernels_for_linears([layers, *others], vllm_config)
    for mlp in dict.fromkeys(m.mlp for m in layers.children() if hasattr(m, "mlp")):
        paths.choose(choice.GATE, why_not or guarded(_fuse_gate, mlp, vllm_config))
    for path, (attribute, class_name, portable) in _MIXERS.items():
        why_not = _why_no_kernels(vllm_config, portable=portable)
        if mixers := [getattr(m, attribute) for m in layers.children() if hasattr(m, attribute)]:
            paths.choose(path, why_not or guarded(_fuse_mixers, mixers, class_name, vllm_config))


def _why_no_kernels(vllm_config: VllmConfig, *, portable: bool = False) -> str | None:
    is_compiled = vllm_config.compilation_config.mode != CompilationMode.NONE
    return choice.why_no_decode_kernels(vllm_config, portable=portable) or first_reason(
        (is_compiled, "the model is compiled by torch.compile")
    )


def use_kernels_for_linears(models: list[nn.Module], vllm_config: VllmConfig) -> None:
    """Leaves out `conv1d` and `in_proj_ba`, which the fused DeltaNet kernel computes itself."""
    layers = unquantized.unquantized_layers(*models)
    large = [layer for layer in layers if not layer.prefix.endswith(("conv1d", "in_proj_ba"))]
    choice.use_streaming(large, _why_no_kernels(vllm_config), vllm_config)


def _fuse_gate(mlp: Any, vllm_config: VllmConfig) -> str | None:
    """Returns why not, if it leaves the MLP as it is."""
    from vllm_loop_plugin.families.sensenova.fused_mlp import FusedMLP

    if why_not := _why_not_subclass(mlp, FusedMLP) or choice.prepare_gate(
        mlp.gate_up_proj, vllm_config
    ):
        return why_not
    mlp.__class__ = FusedMLP
    return None


def _why_not_subclass(module: nn.Module, fused: type) -> str | None:
    if type(module) is not fused.__base__:
        return f"vLLM built the layer as a {type(module).__name__}"
    return find_lost_override(fused)


def _fuse_mixers(mixers: list[Any], class_name: str, vllm_config: VllmConfig) -> str | None:
    """Turns all layers into the fused class, if it gives vLLM's result on a step of the first."""
    fused, first = pkgutil.resolve_name(f"{__package__}.{class_name}"), mixers[0]
    if step.decodes_in_pieces(vllm_config):
        return step.IN_PIECES
    if why_not := _why_not_subclass(first, fused):
        return why_not

    def try_fused() -> str | None:
        for mixer in mixers:
            mixer.__class__, mixer.most_tokens = fused, 1 + vllm_config.num_speculative_tokens
        reasons = (mixer.why_not(vllm_config) for mixer in mixers)
        return next(filter(None, reasons), None) or find_fault(first, vllm_config)

    why_not = guarded(try_fused)
    for mixer in mixers if why_not else ():
        mixer.__class__ = fused.__base__
    return why_not


def find_fault(layer: Any, vllm_config: VllmConfig) -> str | None:
    """Compiles a fused layer's kernels, and compares one step with that of its class in vLLM."""
    device = next(layer.parameters()).device
    trial = layer.trial(seeded_normal(device, vllm_config.model_config.dtype))
    layer.compile_kernels()
    return trial.find_fault(layer.forward, super(type(layer), layer).forward, vllm_config)


def use_kernel_for_head_copy(head: Any, vllm_config: VllmConfig) -> None:
    """`head` is a draft's NVFP4 copy of the LM head."""

    def take_over() -> str | None:
        from vllm_loop_plugin.quantization.fp4 import head_copy

        return head_copy.take_over(head)

    why_not = _why_no_kernels(vllm_config, portable=True) or choice.other_backend(vllm_config)
    why_not = why_not or guarded(take_over)
    tuned_paths(vllm_config).choose("the plugin's kernel for the draft head", why_not)
