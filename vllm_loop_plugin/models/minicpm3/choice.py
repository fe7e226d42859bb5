"""Which attention a run of MiniCPM3 gets. Whatever the latent cache cannot serve, stock's can."""

from enum import Enum
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size


class Latent(Enum):
    """By vLLM's name for the back end."""

    CPU_MLA = "PyTorch"
    FLASH_ATTN_MLA = "FlashAttention 3"
    TRITON_MLA = "Triton"


_PLAIN_CACHES = ("auto", "bfloat16", "float16")
_FP8_CACHES = ("fp8", "fp8_e4m3")


def refuse_unsupported(config: Any) -> None:
    cache, ranks = config.cache_config.cache_dtype, config.parallel_config.tensor_parallel_size
    if cache.endswith("_ds_mla"):
        raise ValueError(
            f"--kv-cache-dtype is {cache}, which has DeepSeek's sizes and not MiniCPM3's. Use fp8."
        )
    if pad_vocab_size(config.model_config.get_vocab_size()) % ranks:
        raise ValueError(
            f"--tensor-parallel-size is {ranks}, which does not divide MiniCPM3's padded "
            "vocabulary. Use 1, 2, 4 or 8."
        )


def choose_attention(config: Any, capability: int | None) -> Latent | str:
    """A back end for the latent cache, or why there is none. `capability` is None on a CPU."""
    asked = getattr(config.attention_config.backend, "name", None)
    parallel, speculation = config.parallel_config, config.speculative_config
    quantization = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    for applies, reason in [
        (config.lora_config, "an adapter on kv_b_proj cannot be absorbed"),
        (config.kv_transfer_config, "a KV connector expects keys and values"),
        (speculation and "ngram" not in speculation.method, "the draft has a cache of its own"),
        (parallel.decode_context_parallel_size > 1, "decoding is context-parallel"),
        (parallel.prefill_context_parallel_size > 1, "prefill is context-parallel"),
        (
            any(value for key, value in quantization.items() if key.startswith("kv_cache")),
            "the checkpoint's cache scales are for keys and values",
        ),
        (asked and asked not in Latent.__members__, f"--attention-backend is {asked}"),
    ]:
        if applies:
            return reason
    cache = config.cache_config.cache_dtype
    if capability is None:
        return Latent.CPU_MLA if cache == "auto" else f"--kv-cache-dtype is {cache}"
    if asked is None:
        return "on a GPU, it takes --attention-backend FLASH_ATTN_MLA or TRITON_MLA"
    backend = Latent[asked]
    if backend is Latent.FLASH_ATTN_MLA:
        fits = capability // 10 == 9 and cache in _PLAIN_CACHES
    else:
        caches = _PLAIN_CACHES + (_FP8_CACHES if capability >= 89 else ())
        fits = backend is Latent.TRITON_MLA and capability >= 80 and cache in caches
    if not fits or config.model_config.dtype == torch.float32:
        raise ValueError(
            f"--attention-backend is {asked}, which cannot run on this GPU with --dtype "
            f"{config.model_config.dtype} and --kv-cache-dtype {cache}. Remove the flag."
        )
    return backend
