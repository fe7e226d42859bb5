"""The specification of `few_tokens.linear`. Sums are in FP32."""

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.fusion import NO_FUSION, Fusion


def linear(
    x: Tensor, weight: Tensor, fusion: Fusion = NO_FUSION, dtype: torch.dtype | None = None
) -> Tensor:
    """[tokens, K] -> [tokens, N], in `dtype` or else in the dtype of `x`."""
    return fusion.reference(x, lambda inputs: inputs @ weight.float().T).to(dtype or x.dtype)
