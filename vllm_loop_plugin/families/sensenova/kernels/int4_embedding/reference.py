"""Looking up an INT4 table in plain PyTorch."""

import torch
from torch import Tensor

PER_WORD = 8


def _nibbles(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2)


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
    steps = (
        _nibbles(codes[ids]).unflatten(-1, (groups, -1)) - _nibbles(zeros[ids])[..., :groups, None]
    )
    return (steps * scales[ids].float()[..., None]).flatten(-2).to(dtype)
