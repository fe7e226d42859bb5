"""Launches the attention kernels, with the arguments of their references.

All tensors but `positions` are contiguous, and a head's width is a power of two.
"""

from collections.abc import Sequence

from torch import Tensor
from triton import next_power_of_2

from vllm_loop_plugin.kernels.runtime.ops import pdl_options
from vllm_loop_plugin.speech.kernels.talker import triton_attention
from vllm_loop_plugin.speech.kernels.talker.reference import HeadNorms


def attend(qkv: Tensor, start: int, cache: Tensor, angles: Tensor, norms: HeadNorms) -> Tensor:
    _, requests, kv_heads, positions, width = cache.shape
    heads = qkv.shape[1] // width - 2 * kv_heads
    out = qkv.new_empty(len(qkv), heads * width)
    triton_attention.attend[requests, heads](
        out, qkv, cache, angles, *norms, start,
        NEW=len(qkv) // requests, HEADS=heads, KV_HEADS=kv_heads, POSITIONS=positions, WIDTH=width,
        BLOCK_POSITIONS=next_power_of_2(positions), num_warps=1, **pdl_options(qkv.device),
    )  # fmt: skip
    return out


def apply_rope(
    qkv: Tensor,
    kv_heads: int,
    positions: Tensor,
    sections: Sequence[int],
    angles: Tensor,
    norms: HeadNorms,
) -> Tensor:
    width = angles.shape[1]
    heads = qkv.shape[1] // width - 2 * kv_heads
    out = qkv.new_empty(len(qkv), (heads + kv_heads) * width)
    triton_attention.apply_rope[len(qkv), heads + kv_heads](
        out, qkv, positions, angles, *norms, positions.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, WIDTH=width, HEIGHT_PAIRS=sections[1],
        WIDTH_PAIRS=sections[2], num_warps=1, **pdl_options(qkv.device),
    )  # fmt: skip
    return out
