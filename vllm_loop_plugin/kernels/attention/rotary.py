"""Launches the kernel that `reference.rotate` and `reference.store` specify."""

import triton
from torch import Tensor

from vllm_loop_plugin.kernels.attention import triton_kernels
from vllm_loop_plugin.kernels.attention.reference import Rotary
from vllm_loop_plugin.kernels.runtime.ops import pdl_options

_HEADS_AT_ONCE = 8


def _launch(
    inputs: tuple[Tensor, Tensor, Tensor],
    positions: Tensor,
    rotary: Rotary,
    k_out: Tensor,
    slots: Tensor | None = None,
) -> Tensor:
    (q, k, _), size = inputs, rotary.angles.shape[1]
    q_out, heads = q.new_empty(q.shape), q.shape[1] // size
    layout = (0, 0, 0, 0) if slots is None else (k_out.shape[2], *k_out.stride()[:3])
    tokens = len(q) if slots is None else min(len(q), len(slots))
    triton_kernels.rotate[tokens, triton.cdiv(heads, _HEADS_AT_ONCE)](
        *inputs, *(x.stride(0) for x in inputs), positions, rotary.angles,
        q if rotary.bias is None else rotary.bias, q_out, k_out, slots, *layout,
        HEADS=heads, KV_HEADS=k.shape[1] // size, D=size, AT_ONCE=_HEADS_AT_ONCE,
        BLOCK=triton.next_power_of_2(size), INTERLEAVED=rotary.is_interleaved,
        HAS_BIAS=rotary.bias is not None, num_warps=2, **pdl_options(q.device),
    )  # fmt: skip
    return q_out


def rotate(q: Tensor, k: Tensor, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
    k_out = k.new_empty(k.shape)
    return _launch((q, k, k), positions, rotary, k_out), k_out


def rotate_and_store(
    qkv: tuple[Tensor, Tensor, Tensor],
    positions: Tensor,
    rotary: Rotary,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    """For a decode step, whose padding may lack slots. Returns the queries."""
    return _launch(qkv, positions, rotary, cache, slots)
