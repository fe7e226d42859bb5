"""The specification of the kernels in this folder."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """As vLLM's attention metadata has it. A request without tokens is padding."""

    starts: Tensor  # int32 [requests + 1]
    lengths: Tensor  # int32 [requests], with this step's tokens
    pages: Tensor  # int32 [requests, most pages]


class Rotary(NamedTuple):
    """RoPE over the whole head."""

    angles: Tensor  # [positions, head size]: the cosines, then the sines
    is_interleaved: bool  # it turns adjacent values, and not the two halves of a head
    bias: Tensor | None = None  # [2, heads * head size], added to q and k beforehand


def rotate(q: Tensor, k: Tensor, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
    """`q` and `k` are [tokens, their heads * head size]."""
    cos, sin = rotary.angles[positions, None].float().chunk(2, -1)

    def turn(x: Tensor, part: int) -> Tensor:
        biased = x.float() if rotary.bias is None else x.float() + rotary.bias[part]
        heads = biased.unflatten(1, (-1, rotary.angles.shape[1]))
        a, b = (heads[..., ::2], heads[..., 1::2]) if rotary.is_interleaved else heads.chunk(2, -1)
        turned = [a * cos - b * sin, b * cos + a * sin]
        return torch.stack(turned, -1 if rotary.is_interleaved else -2).flatten(1).to(x.dtype)

    return turn(q, 0), turn(k, 1)


def store(k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
    """`cache` is [pages, KV heads, page size, 2 * head size]: a key, then its value.

    `slots` says where each token goes, or has -1 for nowhere.
    """
    _, kv_heads, page_size, _ = cache.shape
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            both = [x[token].reshape(kv_heads, -1) for x in (k, v)]
            cache[slot // page_size, :, slot % page_size] = torch.cat(both, 1)


def attend(q: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    """Causal attention in FP32 over a cache that has the step's keys. Padding is unspecified."""
    _, kv_heads, page_size, width = cache.shape
    q = q.reshape(len(q), -1, width // 2)
    output, starts = torch.zeros_like(q, dtype=torch.float32), batch.starts.tolist()
    for request, length in enumerate(batch.lengths.tolist()):
        pages = cache[batch.pages[request, : -(-length // page_size)]]
        cached = pages.transpose(0, 1).flatten(1, 2).float()
        keys, values = cached.repeat_interleave(q.shape[1] // kv_heads, dim=0).chunk(2, dim=-1)
        for token in range(starts[request], starts[request + 1]):
            seen = length - (starts[request + 1] - 1 - token)
            scores = (keys[:, :seen] * q[token, :, None]).sum(-1) * (width // 2) ** -0.5
            output[token] = (scores.softmax(-1)[..., None] * values[:, :seen]).sum(1)
    return output.flatten(1)
