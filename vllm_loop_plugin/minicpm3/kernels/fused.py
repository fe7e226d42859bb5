"""`prepare` on a GPU. It runs inside vLLM's attention op, so it needs no op of its own."""

import triton
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.ops import pdl_options
from vllm_loop_plugin.minicpm3.kernels import triton_kernels
from vllm_loop_plugin.minicpm3.kernels.reference import LayerTensors


def prepare(
    q: Tensor,
    rows: Tensor,
    positions: Tensor,
    slots: Tensor,
    layer: LayerTensors,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference`. The three widths are powers of two, and each token's values contiguous."""
    (tokens, heads, width), rank, rope = q.shape, len(layer.norm), layer.angles.shape[1]
    queries = q.new_empty(tokens, heads, width if keys is None else rank + rope)
    latent, k_rope = rows.new_empty(tokens, rank), rows.new_empty(tokens, rope)
    tile = 32 if keys is None else 16
    triton_kernels.prepare[triton.cdiv(tokens, tile), heads + 1](
        q, rows, positions, slots, *layer, keys, queries, latent, k_rope,
        tokens, layer.cache.shape[1], q.stride(0), rows.stride(0), *layer.cache.stride()[:2],
        KEYS_STRIDES=None if keys is None else keys.stride(),
        HEADS=heads, NOPE=width - rope, ROPE=rope, RANK=rank, BLOCK_T=tile,
        num_warps=8, **pdl_options(q.device),
    )  # fmt: skip
    return queries, latent, k_rope
