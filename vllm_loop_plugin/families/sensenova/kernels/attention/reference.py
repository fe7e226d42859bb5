"""The specification of an attention decode step, on the cache layout of vLLM's FlashAttention."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.attention.reference import Batch, attend, store
from vllm_loop_plugin.kernels.fusion import rms_norm

HEAD_SIZE = 256


class GatedAttention(NamedTuple):
    """One visit's weights and cache, on this rank."""

    q_norm: Tensor  # [HEAD_SIZE]; both norms scale by 1 + weight
    k_norm: Tensor
    eps: float
    angles: Tensor  # [positions, rotated values]: the cosines, then the sines
    sections: tuple[int, int]  # how many frequencies interleaved M-RoPE gives to height and width
    cache: Tensor  # [pages, KV heads, page size, 2 * HEAD_SIZE]: a key, then its value


class Requests(NamedTuple):
    batch: Batch
    slots: Tensor  # int64 [tokens]: where each token goes in the cache, or -1 for nowhere
    positions: Tensor  # int64 [3, tokens]: time, height and width


def _norm_and_rotate(x: Tensor, norm: Tensor, layer: GatedAttention, positions: Tensor) -> Tensor:
    normed = rms_norm(x, 1 + norm.float(), layer.eps).to(x.dtype)
    half = layer.angles.shape[1] // 2
    frequency = torch.arange(half, device=x.device)
    counts = frequency.new_tensor([half, *layer.sections])
    axis = torch.where(frequency // 3 < counts[frequency % 3], frequency % 3, 0)
    rows = positions[axis].T
    cos, sin = (layer.angles[rows, frequency + first][:, None].float() for first in (0, half))
    a, b, rest = normed.split([half, half, HEAD_SIZE - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def decode(qkv: Tensor, layer: GatedAttention, requests: Requests) -> Tensor:
    """Updates the cache, and returns the input of `o_proj`. Rows of padding are unspecified.

    `qkv` has each head's query and gate in turn, then the keys, then the values.
    """
    kv_heads = layer.cache.shape[1]
    heads = qkv.unflatten(1, (-1, HEAD_SIZE))
    both, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    q = _norm_and_rotate(both[:, ::2], layer.q_norm, layer, requests.positions)
    k = _norm_and_rotate(k, layer.k_norm, layer, requests.positions)
    store(k, v, layer.cache, requests.slots)
    gates = both[:, 1::2].float().sigmoid().flatten(1)
    return (attend(q, layer.cache, requests.batch) * gates).to(qkv.dtype)
