"""The cache that one visit of a layer needs."""

from typing import Any, NamedTuple


class Cache(NamedTuple):
    kind: str
    bytes_per_token: int = 0
    bytes_per_sequence: int = 0
    window: int | None = None

    def bytes_for(self, tokens: int) -> int:
        return self.bytes_per_sequence + self.bytes_per_token * min(tokens, self.window or tokens)


def _recurrent_state(text: Any, value_bytes: int) -> Cache:
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    values = text.linear_num_value_heads * text.linear_value_head_dim
    convolution = (2 * keys + values) * (text.linear_conv_kernel_dim - 1) * value_bytes
    state_bytes = 4 if getattr(text, "mamba_ssm_dtype", None) == "float32" else value_bytes
    state = values * text.linear_key_head_dim * state_bytes
    return Cache("recurrent state", bytes_per_sequence=convolution + state)


def cache_of(text: Any, layer: int, value_bytes: int, cached_bytes: int) -> Cache:
    """`text` is the decoder's config. `cached_bytes` is 1 for an FP8 cache."""
    kinds = getattr(text, "layer_types", None)
    if kinds and kinds[layer] == "linear_attention":
        return _recurrent_state(text, value_bytes)
    if getattr(text, "kv_lora_rank", None):
        return Cache("latent cache", (text.kv_lora_rank + text.qk_rope_head_dim) * cached_bytes)
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    is_windowed = not kinds or kinds[layer] == "sliding_attention"
    window = getattr(text, "sliding_window", None) if is_windowed else None
    kind = "sliding-window cache" if window else "KV cache"
    return Cache(kind, 2 * heads * width * cached_bytes, window=window)
