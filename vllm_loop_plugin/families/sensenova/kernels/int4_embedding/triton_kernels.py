"""The lookup in one launch, with a program for each id."""

import triton
import triton.language as tl


@triton.jit
def _load_nibbles(words_ptr, index, mask):
    return tl.load(words_ptr + index // 8, mask, 0) >> (index % 8 * 4) & 15


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def look_up(
    ids_ptr,
    codes_ptr,
    zeros_ptr,
    scales_ptr,
    rows_out,
    H: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)
    row, group, mask = tl.load(ids_ptr + token).to(tl.int64), column // (H // GROUPS), column < H
    codes = _load_nibbles(codes_ptr + row * (H // 8), column, mask)
    zeros = _load_nibbles(zeros_ptr + row * ((GROUPS + 7) // 8), group, mask)
    scales = tl.load(scales_ptr + row * GROUPS + group, mask, 0.0).to(tl.float32)
    tl.store(rows_out + token * H + column, (codes - zeros).to(tl.float32) * scales, mask)
