"""Chooses MiniCPM3's attention: the latent cache (MLA), or else a cache of keys and values."""

from enum import Enum
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size

from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.kernels.runtime.card import Card


class Latent(Enum):
    """The back ends for the latent cache, by their names in vLLM."""

    CPU_MLA = "PyTorch"
    FLASH_ATTN_MLA = "FlashAttention 3"
    TRITON_MLA = "Triton"


_SIZES = {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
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


def choose_attention(config: Any, card: Card) -> Latent | str:
    """A back end for the latent cache, or why there is none."""
    asked = getattr(config.attention_config.backend, "name", None)
    parallel, speculation = config.parallel_config, config.speculative_config
    model = config.model_config.hf_config
    quantization = getattr(model, "quantization_config", None) or {}
    quantization = quantization | (quantization.get("quantization") or {})  # ModelOpt's nesting
    has_own_sizes = all(getattr(model, name) == size for name, size in _SIZES.items())
    rotated_share = (model.rope_parameters or {}).get("partial_rotary_factor", 1)
    load_format = config.load_config.load_format
    if reason := first_reason(
        (config.lora_config, "an adapter on kv_b_proj cannot be absorbed"),
        (config.kv_transfer_config, "a KV connector expects keys and values"),
        (speculation and "ngram" not in speculation.method, "the draft has a cache of its own"),
        (parallel.decode_context_parallel_size > 1, "decoding is context-parallel"),
        (parallel.prefill_context_parallel_size > 1, "prefill is context-parallel"),
        (
            any(value for key, value in quantization.items() if key.startswith("kv_cache")),
            "the checkpoint's cache scales are for keys and values",
        ),
        (config.compilation_config.pass_config.fuse_attn_quant, "fuse_attn_quant is set"),
        (not has_own_sizes or rotated_share != 1, "its heads do not have MiniCPM3-4B's sizes"),
        (
            "sharded" in load_format or load_format == "tensorizer",
            f"--load-format {load_format} has upstream vLLM's parameter names",
        ),
        (asked and asked not in Latent.__members__, f"--attention-backend is {asked}"),
    ):
        return reason
    cache = config.cache_config.cache_dtype
    if not card.capability:
        return Latent.CPU_MLA if cache == "auto" else f"--kv-cache-dtype is {cache}"
    dtype = config.model_config.dtype
    able = _gpu_backends(card, cache) if dtype != torch.float32 else []
    if asked and Latent[asked] not in able:
        raise ValueError(
            f"--attention-backend is {asked}, which cannot run on this GPU with --dtype "
            f"{dtype} and --kv-cache-dtype {cache}. Remove the flag."
        )
    if not able:
        return f"this GPU has no back end for it with --dtype {dtype} and --kv-cache-dtype {cache}"
    backend = Latent[asked] if asked else able[0]
    if backend is Latent.TRITON_MLA and speculation and config.scheduler_config.async_scheduling:
        # vLLM would run a shortened draft as a prefill, with a length that counts rejected tokens.
        return "on Triton, drafts need --no-async-scheduling"
    return backend


def _gpu_backends(card: Card, cache: str) -> list[Latent]:
    """The fastest first."""
    is_plain, is_fp8 = cache in _PLAIN_CACHES, cache in _FP8_CACHES
    fits = {
        Latent.FLASH_ATTN_MLA: is_plain and card.has("wgmma"),
        Latent.TRITON_MLA: (is_plain and card.has("bf16")) or (is_fp8 and card.has("fp8")),
    }
    return [backend for backend, can_run in fits.items() if can_run]
