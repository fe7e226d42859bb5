"""`prepare` in one launch. For each tile of tokens, a program takes one head or the cache."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs


@triton.jit
def _rotate(x_ptr, angles_ptr, mask, ROPE: tl.constexpr):
    i = tl.arange(0, ROPE)[None, :]
    own = tl.load(x_ptr + i, mask, 0.0)
    other = tl.load(x_ptr + (i + ROPE // 2) % ROPE, mask, 0.0).to(tl.float32)
    cos = tl.load(angles_ptr + i % (ROPE // 2), mask, 0.0).to(tl.float32)
    sin = tl.load(angles_ptr + i % (ROPE // 2) + ROPE // 2, mask, 0.0).to(tl.float32)
    return (own.to(tl.float32) * cos + tl.where(i < ROPE // 2, -other, other) * sin).to(own.dtype)


@triton.jit
def _store_in_cache(to, values, mask, scale_ptr):
    if to.dtype.element_ty.is_fp8():
        values = tl.clamp(values.to(tl.float32) / tl.load(scale_ptr), -448.0, 448.0)
    tl.store(to, values.to(to.dtype.element_ty), mask)


@triton.jit(
    do_not_specialize=["tokens", "block_size"],
    do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"],
)
def prepare(
    q_ptr,
    rows_ptr,
    positions_ptr,
    slots_ptr,
    angles_ptr,
    norm_ptr,
    eps,
    cache_ptr,
    scale_ptr,
    keys_ptr,
    q_out,
    latent_out,
    k_rope_out,
    tokens,
    block_size,
    q_stride,
    rows_stride,
    block_stride,
    slot_stride,
    KEYS_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PDL: tl.constexpr,
):
    token = (tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    head, mask = tl.program_id(1), token < tokens
    nope, rope, rank = tl.arange(0, NOPE), tl.arange(0, ROPE)[None, :], tl.arange(0, RANK)[None, :]
    if head < HEADS:
        if keys_ptr is not None:
            keys_ptr += head * KEYS_STRIDES[0]
            keys = tl.load(keys_ptr + nope[:, None] * KEYS_STRIDES[1] + rank * KEYS_STRIDES[2])
        await_inputs(PDL)
        angles = angles_ptr + tl.load(positions_ptr + token, mask, 0) * ROPE
        q = q_ptr + token * q_stride + head * (NOPE + ROPE)
        q_nope = tl.load(q + nope[None, :], mask, 0.0)
        q_rope = _rotate(q + NOPE, angles, mask, ROPE)
        if keys_ptr is not None:
            to = q_out + (token * HEADS + head) * (RANK + ROPE)
            tl.store(to + rank, tl.dot(q_nope, keys), mask)
            tl.store(to + RANK + rope, q_rope, mask)
        else:
            to = q_out + (token * HEADS + head) * (NOPE + ROPE)
            tl.store(to + nope[None, :], q_nope, mask)
            tl.store(to + NOPE + rope, q_rope, mask)
    else:
        norm = tl.load(norm_ptr + rank).to(tl.float32)
        await_inputs(PDL)
        angles = angles_ptr + tl.load(positions_ptr + token, mask, 0) * ROPE
        slot = tl.load(slots_ptr + token, mask, -1)
        row = rows_ptr + token * rows_stride
        raw = tl.load(row + rank, mask, 0.0).to(tl.float32)
        k_rope = _rotate(row + RANK, angles, mask, ROPE)
        scale = tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / RANK + eps)
        latent = (raw * scale * norm).to(k_rope.dtype)
        tl.store(latent_out + token * RANK + rank, latent, mask)
        tl.store(k_rope_out + token * ROPE + rope, k_rope, mask)
        cached = cache_ptr + slot // block_size * block_stride + slot % block_size * slot_stride
        _store_in_cache(cached + rank, latent, slot >= 0, scale_ptr)
        _store_in_cache(cached + RANK + rope, k_rope, slot >= 0, scale_ptr)
