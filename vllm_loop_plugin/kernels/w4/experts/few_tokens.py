"""Compiles and launches `few_tokens.cu`, on experts that `humming.pack` has packed."""

import functools

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines
from vllm_loop_plugin.kernels.w4.experts.reference import Experts, Routing
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import packed_shape
from vllm_loop_plugin.kernels.w4.shape import Shape

# Each token reads its own experts' weights, which is wasteful once tokens share many experts.
MOST_TOKENS = 4
_LARGEST_CLUSTER = 8


@functools.cache
def variant(shape: Shape, top_k: int, card: Card, *, is_down: bool) -> tuple[Program, int]:
    """The program, and its number of blocks for each row of the output."""
    rounds, warps = -(-top_k // _LARGEST_CLUSTER), 8 if shape.k > 1024 else 4
    split = -(-top_k // rounds) if is_down else 1
    macros = defines(**shape.constants(), is_down=is_down, top_k=top_k, split=split, warps=warps)
    macros += defines(most_tokens=MOST_TOKENS)
    program = Program("kernels/w4/experts/few_tokens.cu", "fp4_experts", card, macros, 32 * warps)
    return program, -(-shape.n // 64) * split


def mix(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    """The first call compiles the kernels. `routing.ids` must be int32."""
    top_k, hidden, width = routing.ids.shape[1], experts.hidden, experts.width
    inner, total = x.new_empty(len(x) * top_k, width), torch.empty_like(x)
    for y, inputs, projection, n in (
        (inner, x, experts.gate_up, 2 * width),
        (total, inner, experts.down, hidden),
    ):
        shape = packed_shape(n, inputs.shape[1], experts.group, x.dtype, x.device)
        program, blocks = variant(shape, top_k, card_of(x.device), is_down=y is total)
        program.launch(len(y) * blocks, y, inputs, *projection[:5], *routing, *experts.activation)
    return total
