"""Both GEMMs on Humming, which gathers each expert's tokens by an index."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.experts import glue
from vllm_loop_plugin.kernels.w4.experts.reference import Experts, Projection, Routing
from vllm_loop_plugin.kernels.w4.experts.slabs import pack_in_slabs
from vllm_loop_plugin.kernels.w4.fp4 import humming_layout
from vllm_loop_plugin.kernels.w4.fp4.reference import Fp4Weight
from vllm_loop_plugin.kernels.w4.fp8.reference import row_exponents


def pack(experts: Experts, dtype: torch.dtype, *, for_fp8: bool = False) -> Experts:
    """Packs in place, and leaves the tensors of `experts` empty."""
    (gate_up,), (down,) = (
        pack_in_slabs(lambda slab: [_pack(slab, dtype, for_fp8)], projection)
        for projection in experts[:2]
    )
    return experts._replace(gate_up=gate_up, down=down)


def _pack(projection: Projection, dtype: torch.dtype, for_fp8: bool) -> Projection:
    codes, scales, factors, bias = projection[:4]
    exact = [
        humming_layout.with_plain_scales(Fp4Weight(*expert), dtype)
        for expert in zip(codes, scales, factors, strict=True)
    ]
    codes, scales, factors = (
        torch.stack([getattr(weight, name) for weight in exact])
        for name in ("codes", "scales", "factors")
    )
    common = Projection(codes, scales, factors, bias).smallest_factors()
    codes, scales = humming_layout.repack(codes, scales, common, dtype)
    exponents = torch.stack(list(map(row_exponents, exact))) if for_fp8 else None
    return Projection(codes, scales, factors / common[:, None], bias, common, exponents)


@functools.cache
def _schedules(layer: str, batch_invariant: bool, device: torch.device) -> tuple[str, Any]:
    """Humming's mode, and its choice of tiles for each range of rows."""
    from humming.tune import get_heuristics_config

    mode: dict[str, Any] = {"gemm_type": "indexed", "use_batch_invariant": batch_invariant}
    return json.dumps(mode), get_heuristics_config(json.loads(layer), **mode, device=device)


def mix(
    x: Tensor, experts: Experts, routing: Routing, locks: Tensor, *, batch_invariant: bool
) -> Tensor:
    from humming.ops import humming_gemm
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    count, local_ids = len(experts.down.factors), routing.local_ids
    total = experts.total(routing)
    rows = -(-routing.ids.numel() * count // total)  # on this rank, if the routing is even

    @functools.cache
    def sort_pairs(block: int) -> tuple[Tensor, Tensor, Tensor]:
        return moe_align_block_size(
            routing.ids, block, total, local_ids, ignore_invalid_experts=True
        )

    def multiply(inputs: Tensor, projection: Projection, outputs: int) -> Tensor:
        shape = (outputs, inputs.shape[1], experts.group, x.dtype, x.device, count)
        layer = humming_layout.layer_config(*shape).to_str()
        mode, schedules = _schedules(layer, batch_invariant, x.device)
        tiles = next(tiles for low, high, tiles in schedules if low < rows <= high)
        sorted_ids, expert_ids, padded_rows = sort_pairs(tiles["block_shape"][0])
        return humming_gemm(
            layer_config=layer,
            compute_config=mode,
            inputs=inputs,
            weight=projection.codes,
            weight_scale=projection.scales,
            weight_scale_2=projection.common_factors,
            sorted_ids=sorted_ids,
            expert_ids=expert_ids,
            num_tokens_padded=padded_rows,
            locks=locks,
            top_k=routing.ids.numel() // len(inputs),
            valid_shape_m=rows,
        )

    inner = x.new_empty(routing.ids.numel(), experts.width)
    glue.activate(multiply(x, experts.gate_up, 2 * experts.width), experts, routing, inner)
    return glue.weighted_sum(multiply(inner, experts.down, experts.hidden), experts, routing)
