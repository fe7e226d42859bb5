"""The plain description of a layer of FP4 experts, and its output in PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.fp4 import reference as fp4
from vllm_loop_plugin.kernels.w4.fp8 import reference as fp8


class Activation(NamedTuple):
    """g * sigmoid(slope * g + cubic * g^3) * (u + offset), with g <= limit and |u| <= limit."""

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float = math.inf

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * (gate * (self.slope + self.cubic * gate**2)).sigmoid() * (up + self.offset)


class Projection(NamedTuple):
    """One `Fp4Weight` for each expert. A kernel keeps `codes` and `scales` in its own layout."""

    codes: Tensor  # uint8 [E, N, K / 2]
    scales: Tensor  # uint8 [E, N, K / group]
    factors: Tensor  # FP32 [E, parts]: output n has factor n % parts
    bias: Tensor | None  # [E, N]
    # [E], once packed: a factor that the kernel applies by itself. `factors` are then the rest.
    common_factors: Tensor | None = None
    exponents: Tensor | None = None  # [E, N], once packed for FP8: see `fp8.row_exponents`

    def smallest_factors(self) -> Tensor:
        """Each expert's common factor. With a larger one, some outputs could overflow FP16."""
        return self.factors.where(self.factors > 0, torch.inf).amin(1).nan_to_num(posinf=1.0)


class Experts(NamedTuple):
    gate_up: Projection  # even outputs are gates, odd ones are the up projection
    down: Projection
    activation: Activation
    hidden: int
    width: int
    group: int

    def total(self, routing: "Routing") -> int:
        """The number of experts on all ranks."""
        return len(self.down.factors if routing.local_ids is None else routing.local_ids)

    def are_busy(self, routing: "Routing") -> bool:
        """Whether the average expert has enough tokens for products in FP8."""
        return routing.ids.numel() > fp8.MOST_UNROUNDED_TOKENS * self.total(routing)


class Routing(NamedTuple):
    ids: Tensor  # [tokens, top k]; an expert of another rank, or a negative id, adds nothing
    weights: Tensor  # FP32 [tokens, top k]
    local_ids: Tensor | None  # [all experts]: each one's index on this rank, or -1


def _linear(x: Tensor, projection: Projection, expert: int, rounds: bool) -> Tensor:
    codes, scales, factors = (tensor[expert] for tensor in projection[:3])
    weight = fp4.Fp4Weight(codes, scales, factors.repeat(len(codes) // len(factors)))
    bias = None if projection.bias is None else projection.bias[expert]
    return (fp8 if rounds else fp4).linear(x.float(), weight, bias)


def mix(x: Tensor, experts: Experts, routing: Routing, *, rounds: bool = False) -> Tensor:
    """[tokens, hidden] -> [tokens, hidden]. Only the activation and the sum are rounded.

    If it `rounds`, both products are in FP8.
    """
    ids = routing.ids.long()
    if routing.local_ids is not None:
        ids = torch.where(ids < 0, -1, routing.local_ids[ids])
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        both = _linear(x[tokens], experts.gate_up, expert, rounds)
        inner = experts.activation(both[:, 0::2], both[:, 1::2]).to(x.dtype)
        outputs = _linear(inner, experts.down, expert, rounds)
        total.index_add_(0, tokens, routing.weights[tokens, slots, None] * outputs)
    return total.to(x.dtype)
