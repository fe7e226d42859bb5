"""Decides which of a loaded model's linear layers run on the few-token kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.kernels.fusion import silu_and_multiply
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.kernels.runtime.samples import sample_inputs
from vllm_loop_plugin.kernels.runtime.support import current_device, why_no_cuda_kernels
from vllm_loop_plugin.quantization import unquantized
from vllm_loop_plugin.quantization.few_tokens import few_tokens_of

LINEAR, GATE, ATTENTION = "16-bit linear kernels", "fused SiLU", "fused attention decode"
LORA = "LoRA adds to each layer's output"
# How code written for one vLLM fails on another, or NVRTC on a new source.
_CHANGES = (ImportError, AttributeError, TypeError, ValueError, AssertionError, RuntimeError)


def why_no_decode_kernels(vllm_config: VllmConfig, *, portable: bool = False) -> str | None:
    return why_no_cuda_kernels(vllm_config, portable=portable) or first_reason(
        (vllm_config.model_config.dtype.itemsize != 2, "its kernels need a 16-bit --dtype"),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set"),
    )


def guarded(choose: Callable[..., str | None], *arguments: Any) -> str | None:
    """`choose` returns why a path is off. If it fails, that is the reason."""
    try:
        return choose(*arguments)
    except _CHANGES as error:
        return f"it does not work here ({error!r})"


def other_backend(vllm_config: VllmConfig) -> str | None:
    backend = vllm_config.kernel_config.linear_backend
    return None if backend == "auto" else f"a flag asks for {backend}"


def use_streaming(layers: list[Any], why_not: str | None, vllm_config: VllmConfig) -> None:
    """`layers` are unquantized linear layers and LM heads."""
    why_not = why_not or (vllm_config.lora_config and LORA) or other_backend(vllm_config)
    for layer in layers:
        tuned_paths(vllm_config).choose(LINEAR, why_not or guarded(unquantized.take_over, layer))


def prepare_gate(gate_up: Any, vllm_config: VllmConfig) -> str | None:
    """Compiles the layer with SiLU and multiply in its epilogue, or returns why not."""
    if why_not := first_reason(
        (vllm_config.lora_config, LORA),
        (not few_tokens_of(gate_up), "gate_up_proj is not on one of the plugin's kernels"),
        (gate_up.bias is not None, "gate_up_proj has a bias"),
    ):
        return why_not
    if not gate_up.quant_method.prepare_gate(gate_up):
        return "it needs gate_up_proj as one product of a multiple of 128 outputs"
    return None if platform_card().is_tuned else _check_gate(gate_up, vllm_config)


def _check_gate(gate_up: Any, vllm_config: VllmConfig) -> str | None:
    """Against the same layer without the epilogue, which has been checked."""
    method, device = gate_up.quant_method, current_device()
    width, dtype = gate_up.input_size_per_partition, vllm_config.model_config.dtype
    sizes = sorted({min(tokens, method.few_tokens) for tokens in (8, 16, 32)})

    def cases() -> Iterator[self_check.Case]:
        for tokens in sizes:
            x = sample_inputs(tokens, width, dtype, device)
            fused = functools.partial(method.apply_gated, gate_up)
            yield self_check.stateless_case(
                x, fused, None, lambda x: silu_and_multiply(method.apply(gate_up, x).float())
            )

    tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in gate_up.named_parameters()]
    key = repr((type(method).__name__, tensors, dtype, sizes))
    return self_check.verdict("gated_linear", key, cases, device).why_not
