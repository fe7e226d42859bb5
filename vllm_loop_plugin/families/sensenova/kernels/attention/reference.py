"""The specification of an attention decode step, on the cache layout of vLLM's FlashAttention."""

from typing import NamedTuple

import torch
from torch import Tensor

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
    """The batch, as vLLM's attention metadata has it. A request without tokens is padding."""

    starts: Tensor  # int32 [requests + 1]
    lengths: Tensor  # int32 [requests], with this step's tokens
    pages: Tensor  # int32 [requests, most pages]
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
    _, kv_heads, page_size, _ = layer.cache.shape
    heads = qkv.unflatten(1, (-1, HEAD_SIZE))
    both, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    q = _norm_and_rotate(both[:, ::2], layer.q_norm, layer, requests.positions)
    k = _norm_and_rotate(k, layer.k_norm, layer, requests.positions)
    for token, slot in enumerate(requests.slots.tolist()):
        if slot >= 0:
            layer.cache[slot // page_size, :, slot % page_size] = torch.cat([k[token], v[token]], 1)

    output, starts = torch.zeros_like(q, dtype=torch.float32), requests.starts.tolist()
    for request, length in enumerate(requests.lengths.tolist()):
        pages = layer.cache[requests.pages[request, : -(-length // page_size)]]
        cached = pages.transpose(0, 1).flatten(1, 2).float()
        keys, values = cached.repeat_interleave(q.shape[1] // kv_heads, dim=0).chunk(2, dim=-1)
        for token in range(starts[request], starts[request + 1]):
            seen = length - (starts[request + 1] - 1 - token)
            scores = (keys[:, :seen] * q[token, :, None]).sum(-1) * HEAD_SIZE**-0.5
            output[token] = (scores.softmax(-1)[..., None] * values[:, :seen]).sum(1)
    return (output * both[:, 1::2].float().sigmoid()).flatten(1).to(qkv.dtype)
