"""The GEMM with a packed FP4 weight: one `torch.library` op that picks a kernel by token count."""

import functools
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.base.contracts import agrees
from vllm_loop_plugin.kernels.dense.linear import gate
from vllm_loop_plugin.kernels.fusion import GATED, NO_FUSION
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.ops import aligned, custom_op
from vllm_loop_plugin.kernels.runtime.program import Program
from vllm_loop_plugin.kernels.runtime.samples import sample_inputs
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens, humming, many_tokens, mid_tokens, reference
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed, pack, packed_shape
from vllm_loop_plugin.kernels.w4.fp4.tiling import SIZES, Product, choose_tiling
from vllm_loop_plugin.kernels.w4.fp8 import inputs as fp8_inputs
from vllm_loop_plugin.kernels.w4.fp8 import many_tokens as fp8_many_tokens
from vllm_loop_plugin.kernels.w4.fp8.reference import MOST_UNROUNDED_TOKENS
from vllm_loop_plugin.kernels.w4.shape import Shape

ALL_TOKENS = 2**31 - 1
FEWEST_FOR_SCRATCH = 512  # below this, rounding a whole weight to FP8 costs more than it saves


class Kernel(Enum):
    FEW_TOKENS = auto()
    MID_TOKENS = auto()
    MID_TOKENS_FP8 = auto()
    MANY_TOKENS = auto()
    MANY_TOKENS_FP8 = auto()
    HUMMING = auto()


@functools.lru_cache(maxsize=4096)
def choose_kernel(shape: Shape, card: Card, tokens: int, own_tokens: int, *, fp8: bool) -> Kernel:
    has_mid_tokens = card.has("wgmma") and shape.n % 8 == 0
    if fp8 and tokens > MOST_UNROUNDED_TOKENS:
        if has_mid_tokens and tokens <= SIZES[-1]:
            return Kernel.MID_TOKENS_FP8
        if card.has("wgmma") or tokens >= FEWEST_FOR_SCRATCH:
            return Kernel.MANY_TOKENS_FP8
    if tokens > own_tokens:
        return Kernel.HUMMING
    if tokens <= few_tokens.VARIANTS[-1]:
        is_large = has_mid_tokens and own_tokens == ALL_TOKENS and shape.n * shape.k >= 4096**2
        return Kernel.MID_TOKENS if is_large and tokens > 16 else Kernel.FEW_TOKENS
    if many_tokens.prefers_cublas(shape, tokens):
        return Kernel.MANY_TOKENS
    return Kernel.MID_TOKENS if has_mid_tokens else Kernel.HUMMING


def _output(
    x: Tensor, codes: Tensor, scales: Tensor, factors: Tensor, *_: Any, **options: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(factors) // (1 + options.get("gated", False)))


@custom_op(fake=_output)
def fp4_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor,
    factor_runs: Tensor,
    common_factor: Tensor,
    locks: Tensor,
    bias: Tensor | None,
    exponents: Tensor | None = None,
    *,
    own_tokens: int = ALL_TOKENS,
    gated: bool = False,
    batch_invariant: bool = False,
    one_block_per_sm: bool = False,
) -> Tensor:
    """[..., K] -> [..., N]. The tensors between `x` and `bias` are a `Packed`.

    Args:
        bias: must be a stored weight, since it may be read before the previous kernel has ended.
        exponents: from `fp8.reference.row_exponents`. With them, many tokens are multiplied in FP8.
        own_tokens: the most that the plugin's 16-bit kernels take. Humming takes more.
        gated: applies SiLU and multiply, which halves N. See `Shape.can_be_gated`.
    """
    weight = Packed(codes, scales, factors, factor_runs, common_factor, locks)
    rows = aligned(x.reshape(-1, x.shape[-1]))
    if len(rows) == 0:
        return _output(x, *weight, gated=gated)
    shape = packed_shape(len(factors), rows.shape[1], weight.group, x.dtype, x.device)
    product = Product(shape, gated, fp8=exponents is not None)
    kernel = choose_kernel(shape, card_of(x.device), len(rows), own_tokens, fp8=product.fp8)
    if kernel is Kernel.FEW_TOKENS:
        fusion = GATED if gated else NO_FUSION
        y = few_tokens.multiply(
            rows, weight, shape, bias, fusion, one_block_per_sm=one_block_per_sm
        )
    elif kernel is Kernel.MID_TOKENS:
        y = mid_tokens.multiply(rows, weight, Product(shape, gated), bias)
    elif kernel is Kernel.MID_TOKENS_FP8:
        rounded, token_scales = fp8_inputs.round_inputs(rows)
        y = mid_tokens.multiply(rounded, weight, product, bias, (token_scales, exponents))
    else:
        if kernel is Kernel.MANY_TOKENS:
            y = many_tokens.multiply(rows, weight, shape)
        elif kernel is Kernel.MANY_TOKENS_FP8 and exponents is not None:
            y = fp8_many_tokens.multiply(fp8_inputs.round_inputs(rows), weight, exponents, shape)
        else:
            y = humming.multiply(rows, weight, shape, batch_invariant=batch_invariant)
        y = y if bias is None else y.add_(bias)
        y = gate(y) if gated else y
    return y.view(*x.shape[:-1], -1)


def kernels_for(shape: Shape, card: Card, own_tokens: int, *, fp8: bool) -> dict[int, Kernel]:
    """The kernel at both ends of each range of tokens that shares a tiling."""
    sizes = (*few_tokens.VARIANTS, *SIZES, *(size + 1 for size in SIZES))
    return {size: choose_kernel(shape, card, size, own_tokens, fp8=fp8) for size in sizes}


def programs_for(
    shape: Shape,
    card: Card,
    own_tokens: int,
    *,
    fp8: bool = False,
    gated: bool = False,
    one_block_per_sm: bool = False,
) -> set[Program]:
    """All that `fp4_linear` may launch with these options."""
    programs = {fp8_inputs.program(shape.k, shape.dtype, card)} if fp8 else set()
    if own_tokens:
        fusion = (GATED if gated else NO_FUSION).defines()
        programs |= few_tokens.programs(shape, fusion, card, one_block_per_sm=one_block_per_sm)
    for size, kernel in kernels_for(shape, card, own_tokens, fp8=fp8).items():
        if kernel in (Kernel.MID_TOKENS, Kernel.MID_TOKENS_FP8):
            product = Product(shape, gated, fp8=kernel is Kernel.MID_TOKENS_FP8)
            programs.add(mid_tokens.program(product, choose_tiling(product, size, card), card))
        elif kernel is Kernel.MANY_TOKENS:
            programs.add(many_tokens.decoder(shape, card))
        elif kernel is Kernel.MANY_TOKENS_FP8:
            programs.add(fp8_many_tokens.decoder(shape, card))
    return programs


@functools.cache
def find_fault(group: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Runs a small GEMM: Humming may have changed its layout, and NVRTC may be missing."""
    weight = reference.sample_weight(320, 256, group, device)
    x = sample_inputs(5, 256, dtype, device)
    try:
        shape = packed_shape(320, 256, group, dtype, device)
        got = few_tokens.multiply(x, pack(weight, dtype), shape, None)
    except (ImportError, RuntimeError) as error:
        return f"they do not work here ({error})"
    is_right = agrees(got, reference.linear(x.float(), weight), 0.01)
    return None if is_right else "this version of Humming has another layout"
