"""All of a gated attention layer between `qkv_proj` and `o_proj`, for decode steps."""
