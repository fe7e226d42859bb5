"""The memory of a built model's weights and caches, and what fits on a GPU."""

import re
from collections import Counter
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from vllm_loop_plugin.base import compat

GIB = 1 << 30
# An estimate: vLLM uses this share of a GPU, and keeps so much for activations and CUDA graphs.
USED_SHARE, WORKING_BYTES = 0.92, 3 * GIB
_LARGE_GPU = 70 * GIB  # From this size vLLM runs 1024 sequences by default, and below it 256.


class Cache(NamedTuple):
    layer: int  # Repeats are numbered after the stored layers.
    kind: str
    bytes_per_token: int = 0
    bytes_per_sequence: int = 0
    window: int | None = None


def caches_of(config: VllmConfig) -> list[Cache]:
    """The caches that the engine would allocate for the model that was built from this config."""
    caches = []
    for name, spec in compat.kv_cache_specs(config).items():
        layer, size = int(re.findall(r"\.(\d+)\b", name)[0]), spec.real_page_size_bytes
        if isinstance(spec, MambaSpec):
            caches.append(Cache(layer, "recurrent state", bytes_per_sequence=size))
            continue
        attention = vars(config.compilation_config.static_forward_context[name])
        window = attention.get("sliding_window") or attention.get("attention_chunk_size")
        kind = "latent cache" if isinstance(spec, MLAAttentionSpec) else "KV cache"
        kind = "sliding-window cache" if window else kind
        caches.append(Cache(layer, kind, size // spec.block_size, window=window))
    return caches


def weight_bytes(model: Any, config: VllmConfig) -> int:
    """A stored LM head that the config ties is taken for a copy, which vLLM would drop."""
    parameters = set(model.parameters())
    if config.model_config.word_embeddings_untied_by_checkpoint:
        heads = (module for module in model.modules() if isinstance(module, ParallelLMHead))
        parameters -= {p for head in heads for p in head.parameters() if p.itemsize == 2}
    return sum(parameter.nbytes for parameter in parameters)


def request_bytes(caches: list[Cache], tokens: int) -> int:
    return sum(
        cache.bytes_per_sequence + cache.bytes_per_token * min(tokens, cache.window or tokens)
        for cache in caches
    )


def fewer_sequences(caches: list[Cache], room: int, gpu_bytes: int) -> int | None:
    """vLLM does not start unless each of --max-num-seqs has a block for its recurrent state."""
    if not (state := max(cache.bytes_per_sequence for cache in caches)):
        return None
    # At most, a block holds one state's bytes for each cache of the commonest kind.
    fitting = room // (state * max(Counter(cache.kind for cache in caches).values()))
    default = 1024 if gpu_bytes >= _LARGE_GPU else 256
    return 1 << (fitting.bit_length() - 1) if 0 < fitting < default else None
