"""Looking up an INT4 table in plain PyTorch."""

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import from_nibbles

PER_WORD = 8


def int4_embedding(
    ids: Tensor, codes: Tensor, zeros: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """(code - zero) * scale, rounded once: ids [...] -> [..., hidden].

    Args:
        codes: int32 [vocabulary, hidden / 8], the first element in the lowest four bits.
        zeros: int32 [vocabulary, groups / 8 rounded up], packed in the same way.
        scales: [vocabulary, groups].
    """
    groups = scales.shape[1]
    values, zero_points = (from_nibbles(words[ids], is_signed=False) for words in (codes, zeros))
    steps = values.unflatten(-1, (groups, -1)) - zero_points[..., :groups, None]
    return (steps * scales[ids].float()[..., None]).flatten(-2).to(dtype)
