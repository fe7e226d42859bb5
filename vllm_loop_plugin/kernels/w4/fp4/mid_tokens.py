"""Launches `mid_tokens.cu`."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.runtime.tensor_map import tensor_map
from vllm_loop_plugin.kernels.w4.fp4.tiling import Product, Tiling, choose_tiling, size_for

SOURCE = "kernels/w4/fp4/mid_tokens.cu"


@functools.cache
def program(product: Product, tiling: Tiling, card: Card) -> Program:
    shared = tiling.shared_bytes(product)
    macros = defines(**product.shape.constants(), **tiling._asdict())
    macros += defines(gated=product.gated, fp8=product.fp8, grouped=product.grouped)
    macros += defines(registers=tiling.registers, overlaps=tiling.overlaps, shared_bytes=shared)
    return Program(SOURCE, "fp4_mid_tokens", card, macros, tiling.threads, shared)


def launch(
    product: Product,
    tiling: Tiling,
    y: Tensor,
    x: Tensor,
    weight: Sequence[Any],
    bias: Tensor | None,
    fp8: Sequence[Tensor | None] = (None, None),
    groups: Sequence[Tensor | None] = (None, None, None),
) -> None:
    """`weight` has codes, scales and factors. For the last two, see the kernel's arguments."""
    shape, step, slab = product.shape, tiling.step(product), 64 * tiling.warpgroups
    (codes, scales, factors), size = weight[:3], x.element_size()
    program(product, tiling, card_of(x.device)).launch(
        tiling.blocks(product, len(x)),
        tensor_map(x, size, shape.k, (tiling.tokens, 128 // size), swizzled=True),
        tensor_map(codes, 8, shape.padded_n, (step // 16, slab)),
        tensor_map(scales, 1, shape.padded_n, (step // shape.group, slab)),
        y, factors, bias, len(y), *fp8, *groups,
    )  # fmt: skip


def multiply(
    x: Tensor,
    weight: Sequence[Tensor],
    product: Product,
    bias: Tensor | None,
    fp8: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N]."""
    y = x.new_empty(len(x), product.shape.n // (1 + product.gated), dtype=product.shape.dtype)
    tiling = choose_tiling(product, size_for(len(x)), card_of(x.device))
    launch(product, tiling, y, x, weight, bias, fp8)
    return y
