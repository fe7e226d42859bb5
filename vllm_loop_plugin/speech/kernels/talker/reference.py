"""The specification of the Talker's kernels, in PyTorch. Sums are in FP32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.dense.reference import linear
from vllm_loop_plugin.kernels.fusion import Fusion, Norm, rms_norm, silu_and_multiply

HeadNorms = tuple[Tensor, Tensor, float]  # the queries' weight, the keys', and epsilon


class Experts(NamedTuple):
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    shared_gate_up: Tensor  # [2 * shared inner, hidden]
    shared_down: Tensor  # [hidden, shared inner]
    shared_gate: Tensor  # [1, hidden]
    top_k: int


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), (low, high) = angles.chunk(2, -1), x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def attend(qkv: Tensor, start: int, cache: Tensor, angles: Tensor, norms: HeadNorms) -> Tensor:
    """Norms and rotates queries and keys, adds to the cache, and attends causally.

    qkv     [positions from `start` * requests, (heads + 2 * kv heads) * head]
    cache   [keys or values, requests, kv heads, all positions, head]
    angles  [all positions, head]: cosines, then sines
    """
    (_, requests, kv_heads, _, width), (q_norm, k_norm, eps) = cache.shape, norms
    end = start + len(qkv) // requests
    heads = qkv.view(end - start, requests, -1, width).permute(1, 2, 0, 3)
    q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], 1)
    q = _rotate(rms_norm(q, q_norm, eps), angles[start:end])
    cache[0, :, :, start:end] = _rotate(rms_norm(k, k_norm, eps), angles[start:end])
    cache[1, :, :, start:end] = v
    keys, values = cache[:, :, :, None, :end].float()
    scores = q.unflatten(1, (kv_heads, -1)) @ keys.mT * width**-0.5
    if end - start > 1:
        scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(start + 1)
    mixed = (scores.softmax(-1) @ values).flatten(1, 2)
    return mixed.permute(2, 0, 1, 3).reshape(len(qkv), -1).to(qkv.dtype)


def apply_rope(
    qkv: Tensor,
    kv_heads: int,
    positions: Tensor,
    sections: Sequence[int],
    angles: Tensor,
    norms: HeadNorms,
) -> Tensor:
    """Queries and keys, normed and rotated by `positions` [time or height or width, rows].

    This is interleaved M-RoPE: the axes alternate until height and width fill their `sections`.
    """
    q_norm, k_norm, eps = norms
    by_axis = angles[positions].unflatten(-1, (2, -1))
    mixed = by_axis[0].clone()
    for axis in (1, 2):
        own = slice(axis, 3 * sections[axis], 3)
        mixed[..., own] = by_axis[axis, ..., own]
    q, k, _ = qkv.view(len(qkv), -1, len(q_norm)).tensor_split([-2 * kv_heads, -kv_heads], 1)
    normed = torch.cat([rms_norm(q, q_norm, eps), rms_norm(k, k_norm, eps)], 1)
    return _rotate(normed, mixed.view(len(qkv), 1, -1)).flatten(1).to(qkv.dtype)


def experts(x: Tensor, norm: Norm, logits: Tensor, weights: Experts) -> Tensor:
    """`x` plus the routed and the shared experts of its normed rows."""
    normed = rms_norm(x, *norm)
    best, chosen = logits.topk(weights.top_k)
    both = torch.einsum("rkih,rh->rki", weights.gate_up[chosen].float(), normed)
    gated = silu_and_multiply(both)
    routed = torch.einsum("rkhi,rki,rk->rh", weights.down[chosen].float(), gated, best.softmax(1))
    shared = linear(linear(normed, weights.shared_gate_up, Fusion(gated=True)), weights.shared_down)
    return (x + routed + linear(normed, weights.shared_gate).sigmoid() * shared).to(x.dtype)
