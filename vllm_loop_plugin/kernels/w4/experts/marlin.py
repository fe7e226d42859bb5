"""Both GEMMs on vLLM's Marlin, with sizes padded to its tiles."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.w4.experts import glue
from vllm_loop_plugin.kernels.w4.experts.reference import Experts, Projection, Routing
from vllm_loop_plugin.kernels.w4.experts.slabs import pack_in_slabs
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP

PAD_HIDDEN, PAD_WIDTH = 256, 128


def loses_scales(projection: Projection, dtype: torch.dtype) -> bool:
    """Whether NVFP4 has a scale that Marlin takes as zero: below 2^-6, after BF16's rescaling."""
    scales = projection.scales.unique().view(torch.float8_e4m3fn).float()
    scales = scales[scales != 0]
    if len(scales) == 0:
        return False
    lift = (448 / scales.max()).log2().floor().exp2() if dtype == torch.bfloat16 else 1
    return bool(scales.min() * lift < 2**-6)


def _padded(projection: Projection, group: int, rows: int, inputs: int) -> list[Tensor]:
    """Pads with zero codes, whose scales are finite."""
    return [
        pad(tensor, (0, inputs // per_byte - tensor.shape[2], 0, rows - tensor.shape[1]))
        for tensor, per_byte in ((projection.codes, 2), (projection.scales, group))
    ]


def pack(experts: Experts, dtype: torch.dtype) -> Experts:
    """Packs in place, and leaves the tensors of `experts` empty."""
    gate_up, down = pack_in_slabs(partial(_pack, experts, dtype), *experts[:2])
    return experts._replace(gate_up=gate_up, down=down)


def _pack(experts: Experts, dtype: torch.dtype, *slab: Projection) -> tuple[Projection, Projection]:
    """`common_factors` become the global scales as Marlin wants them, and `factors` the rest."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as upstream

    (gate_up, down), group = slab, experts.group
    hidden = experts.hidden + -experts.hidden % PAD_HIDDEN
    width = experts.width + -experts.width % PAD_WIDTH
    w13, w13_scale = _padded(gate_up, group, 2 * width, hidden)
    w2, w2_scale = _padded(down, group, hidden, width)
    sizes = {"hidden_size": hidden, "intermediate_size_per_partition": width}
    layer: Any = SimpleNamespace(num_experts=len(w13), params_dtype=dtype, **sizes)
    if group != NVFP4_GROUP:
        w13, w2, w13_scale, w2_scale, *_ = upstream.prepare_moe_mxfp4_layer_for_marlin(
            layer, w13, w2, w13_scale, w2_scale, None, None
        )
        gate_up = gate_up._replace(codes=w13, scales=w13_scale)
        return gate_up, down._replace(codes=w2, scales=w2_scale)

    first, second = gate_up.smallest_factors(), down.smallest_factors()
    w13_scale, w2_scale = (scales.view(torch.float8_e4m3fn) for scales in (w13_scale, w2_scale))
    w13, w13_scale, w13_global, w2, w2_scale, w2_global = (
        upstream.prepare_nvfp4_moe_layer_for_marlin(
            layer, w13, w13_scale, first, w2, w2_scale, second, is_act_and_mul=True
        )
    )
    return (
        Projection(w13, w13_scale, gate_up.factors / first[:, None], gate_up.bias, w13_global),
        Projection(w2, w2_scale, down.factors / second[:, None], down.bias, w2_global),
    )


def mix(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    def activate(kind: object, inner: Tensor, products: Tensor, **_: object) -> None:
        glue.activate(products, experts, routing, inner)

    gate_up, down, padding = experts.gate_up, experts.down, -experts.hidden % PAD_HIDDEN
    return fused_marlin_moe(
        hidden_states=pad(x, (0, padding)) if padding else x,
        w1=gate_up.codes,
        w2=down.codes,
        bias1=None,
        bias2=None,
        w1_scale=gate_up.scales,
        w2_scale=down.scales,
        global_scale1=gate_up.common_factors,
        global_scale2=down.common_factors,
        topk_weights=torch.ones_like(routing.weights),  # `glue` applies them after the bias
        topk_ids=routing.ids,
        quant_type_id=scalar_types.float4_e2m1f.id,
        global_num_experts=-1 if routing.local_ids is None else len(routing.local_ids),
        expert_map=routing.local_ids,
        activation_func=activate,
        moe_sum=lambda products, *_: glue.weighted_sum(products, experts, routing),
    )
