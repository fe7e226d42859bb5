"""Launches `triton_kernels`. Rows may be wider than the layer, as Marlin's are."""

import triton
from torch import Tensor

from vllm_loop_plugin.kernels.w4.experts import triton_kernels
from vllm_loop_plugin.kernels.w4.experts.reference import Experts, Routing

BLOCK = 1024


def activate(products: Tensor, experts: Experts, routing: Routing, inner: Tensor) -> None:
    """Writes `inner` [tokens * top k, width] from `products`, which is twice as wide."""
    pairs, padded_width = inner.shape
    triton_kernels.activate[pairs, triton.cdiv(padded_width, BLOCK)](
        products, routing.ids, routing.local_ids, *experts.gate_up[2:4], inner, *experts.activation,
        WIDTH=experts.width, PADDED_WIDTH=padded_width, BLOCK=BLOCK,
    )  # fmt: skip


def weighted_sum(products: Tensor, experts: Experts, routing: Routing) -> Tensor:
    """[tokens * top k, hidden] -> [tokens, hidden]."""
    tokens, top_k = routing.ids.shape
    total = products.new_empty(tokens, experts.hidden)
    triton_kernels.weighted_sum[tokens, triton.cdiv(experts.hidden, BLOCK)](
        products, *routing, *experts.down[2:4], total,
        TOP_K=top_k, HIDDEN=experts.hidden, PADDED_HIDDEN=products.shape[-1], BLOCK=BLOCK,
    )  # fmt: skip
    return total
