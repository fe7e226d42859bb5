"""The specification, and the CPU path. Arithmetic is in FP32."""

from typing import NamedTuple

import torch
from torch import Tensor


class LayerTensors(NamedTuple):
    angles: Tensor  # [positions, rope]: cosines, then sines
    norm: Tensor  # [rank]
    eps: float
    cache: Tensor  # [blocks, block, rank + rope]
    cache_scale: Tensor  # FP32 []: values are divided by it for an FP8 cache


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Element i pairs with i + rope / 2."""
    (first, second), (cos, sin) = x.float().chunk(2, -1), angles.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def prepare(
    q: Tensor,
    rows: Tensor,
    positions: Tensor,
    slots: Tensor,
    layer: LayerTensors,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Caches the tokens whose slot is not negative. Returns queries, latents and rotated keys.

    q      [tokens, heads, nope + rope]
    rows   [tokens, rank + rope], as projected
    keys   [heads, nope, rank] to absorb, which makes the queries rank + rope wide; or None
    """
    angles, cache = layer.angles[positions], layer.cache
    rank, rope = len(layer.norm), angles.shape[1]
    latent = torch.rms_norm(rows[:, :rank].float(), [rank], layer.norm.float(), layer.eps)
    latent, k_rope = latent.to(rows.dtype), _rotate(rows[:, rank:], angles)

    stored = torch.cat([latent, k_rope], -1)
    if cache.element_size() == 1:
        limit = torch.finfo(cache.dtype).max
        stored = (stored.float() / layer.cache_scale).clamp(-limit, limit).to(cache.dtype)
    # Padding rewrites slot 0, which vLLM never hands out. Selecting rows would break a CUDA graph.
    place = slots.clamp(min=0) // cache.shape[1], slots.clamp(min=0) % cache.shape[1]
    bits = cache.view(torch.uint8)
    bits[place] = stored.view(torch.uint8).where(slots[:, None] >= 0, bits[place])

    q_nope = q[..., :-rope]
    if keys is not None:
        q_nope = torch.einsum("thn,hnr->thr", q_nope, keys)
    return torch.cat([q_nope, _rotate(q[..., -rope:], angles[:, None])], -1), latent, k_rope
