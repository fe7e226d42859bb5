"""Both GEMMs in FP8, on `fp4/mid_tokens.cu` and Humming's copy of the weights."""

import functools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program
from vllm_loop_plugin.kernels.w4.experts import glue
from vllm_loop_plugin.kernels.w4.experts.reference import Experts, Projection, Routing
from vllm_loop_plugin.kernels.w4.fp4 import mid_tokens
from vllm_loop_plugin.kernels.w4.fp4.tiling import EXPERT_TOKENS, Product, expert_tiling
from vllm_loop_plugin.kernels.w4.fp8 import inputs
from vllm_loop_plugin.kernels.w4.shape import Shape


def _products(experts: Experts, dtype: torch.dtype) -> list[Product]:
    sizes = ((2 * experts.width, experts.hidden), (experts.hidden, experts.width))
    return [Product(Shape(*n_k, experts.group, dtype), fp8=True, grouped=True) for n_k in sizes]


def programs_for(experts: Experts, dtype: torch.dtype, card: Card) -> set[Program]:
    products = _products(experts, dtype)
    return {inputs.program(product.shape.k, dtype, card) for product in products} | {
        mid_tokens.program(product, expert_tiling(product, tokens, card), card)
        for product in products
        for tokens in EXPERT_TOKENS
    }


def mix(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    total, count = experts.total(routing), routing.ids.numel()
    # Each expert's tokens are padded to whole blocks, so a block is at most their average number.
    block = max((n for n in EXPERT_TOKENS if n * total <= count), default=EXPERT_TOKENS[0])
    groups = moe_align_block_size(
        routing.ids, block, total, routing.local_ids, True, ignore_invalid_experts=True
    )

    def multiply(product: Product, rows: Tensor, projection: Projection) -> Tensor:
        rounded, token_scales = inputs.round_inputs(rows, pairs=groups[0], top_k=count // len(rows))
        weight = (projection.codes, projection.scales, projection.common_factors)
        y = x.new_empty(count, product.shape.n)
        tiling = expert_tiling(product, block, card_of(x.device))
        fp8 = (token_scales, projection.exponents)
        mid_tokens.launch(product, tiling, y, rounded, weight, None, fp8, groups)
        return y

    gate_up, down = (functools.partial(multiply, each) for each in _products(experts, x.dtype))
    inner = x.new_empty(count, experts.width)
    glue.activate(gate_up(x, experts.gate_up), experts, routing, inner)
    return glue.weighted_sum(down(inner, experts.down), experts, routing)
