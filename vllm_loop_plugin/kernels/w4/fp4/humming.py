"""The GEMM on Humming, for the sizes and the GPUs that the plugin has no faster kernel for."""

import json

from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed, layer_config, smallest_factor
from vllm_loop_plugin.kernels.w4.shape import Shape

_MODES = {
    invariant: json.dumps({"gemm_type": "dense", "use_batch_invariant": invariant})
    for invariant in (False, True)
}


def multiply(x: Tensor, weight: Packed, shape: Shape, *, batch_invariant: bool = False) -> Tensor:
    """[tokens, K] -> [tokens, N]. The first call for a shape compiles the kernels for all sizes."""
    from humming.ops import humming_gemm

    # Humming writes 8 outputs at a time; the padded weight has rows for them.
    config = layer_config(shape.n + -shape.n % 8, shape.k, shape.group, shape.dtype, x.device)
    y = humming_gemm(
        layer_config=config.to_str(),
        compute_config=_MODES[batch_invariant],
        inputs=x,
        weight=weight.codes,
        weight_scale=weight.scales,
        weight_scale_2=weight.common_factor,
        locks=weight.locks,
    )[:, : shape.n].contiguous()
    runs = weight.factor_runs.tolist()
    common = smallest_factor(factor for *_, factor in runs)
    for first, end, factor in runs:
        if first < end and factor != common:
            y[:, int(first) : int(end)] *= factor / common
    return y
