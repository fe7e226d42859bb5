"""Decides whether fused kernels can replace vLLM's layers, and collects their operands."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.kernels.dense.few_tokens import MOST_TOKENS, most_tokens
from vllm_loop_plugin.kernels.fusion import Norm
from vllm_loop_plugin.kernels.runtime.support import why_no_cuda_kernels, why_no_gpu_kernels
from vllm_loop_plugin.speech.kernels.talker.reference import HeadNorms


def is_plain(layer: Any) -> bool:
    return isinstance(layer.quant_method, UnquantizedLinearMethod) and layer.bias is None


def why_not_fusable(modules: Iterable[Any], vllm_config: Any) -> str | None:
    """Why the few-token kernel cannot run the linear layers among `modules`, if it cannot."""
    layers = [module for module in modules if isinstance(module, LinearBase)]
    fits = (
        w.dtype == torch.bfloat16 and w.is_contiguous() and most_tokens(*w.shape) == MOST_TOKENS
        for w in (layer.weight for layer in layers if is_plain(layer))
    )
    return why_no_cuda_kernels(vllm_config) or first_reason(
        (vllm_config.parallel_config.tensor_parallel_size > 1, "the model is split over ranks"),
        (not all(map(is_plain, layers)), "its layers are quantized or have biases"),
        (not all(fits), "its kernels need BF16 weights of the published sizes"),
    )


def why_no_fused_code2wav(vllm_config: Any) -> str | None:
    is_16_bit = vllm_config.model_config.dtype.itemsize == 2
    return why_no_gpu_kernels(vllm_config) or (None if is_16_bit else "it needs a 16-bit --dtype")


def norm_of(norm: Any) -> Norm:
    return norm.weight, norm.variance_epsilon


def head_norms_of(attention: Any) -> HeadNorms:
    return attention.q_norm.weight, *norm_of(attention.k_norm)
