"""Random tensors for the checks at a start, drawn without touching the engine's seed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Draw = Callable[..., Tensor]  # a random tensor of the given shape


def seeded_normal(device: torch.device, dtype: torch.dtype) -> Draw:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=dtype, device=device)


def seeded_bytes(device: torch.device, low: int = 0, high: int = 256) -> Draw:
    seeded = torch.Generator(device).manual_seed(0)
    draw = functools.partial(torch.randint, generator=seeded, dtype=torch.uint8, device=device)
    return lambda *shape: draw(low, high, shape)


def sample_inputs(tokens: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return seeded_normal(device, dtype)(tokens, width)


def row_step(rows: int) -> int:
    """A check compares about 64 rows. The step is odd, so they lie at every place in a tile."""
    return max(rows // 64, 1) | 1
