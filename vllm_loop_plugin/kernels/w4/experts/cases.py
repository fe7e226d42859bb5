"""The cases on which the experts' kernels are checked. See `runtime/self_check.py`."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.samples import sample_inputs
from vllm_loop_plugin.kernels.runtime.self_check import Case
from vllm_loop_plugin.kernels.w4.experts import few_tokens, fp8, humming, reference
from vllm_loop_plugin.kernels.w4.experts.reference import Experts, Routing

FEW_TOKENS = (1, 2, few_tokens.MOST_TOKENS)


class Trial(NamedTuple):
    x: Tensor
    routing: Routing
    expected: Tensor


def trial(
    plain: Experts,
    dtype: torch.dtype,
    tokens: int,
    top_k: int,
    local_ids: Tensor | None = None,
    *,
    spread: bool = False,
    rounds: bool = False,
) -> Trial:
    """Call it before packing. All tokens take the same experts, unless they `spread`."""
    device, count = plain.down.codes.device, len(plain.down.codes)
    ids = torch.arange(tokens * top_k, device=device).view(tokens, top_k)
    ids = ids % (max(count, top_k) if spread else top_k)
    if local_ids is not None:  # this rank's experts first
        ids = (local_ids < 0).int().argsort(stable=True)[ids]
    weights = torch.full_like(ids, 1 / top_k, dtype=torch.float32)
    x = sample_inputs(tokens, plain.hidden, dtype, device)
    routing = Routing(ids.int(), weights, local_ids)
    return Trial(x, routing, reference.mix(x, plain, routing, rounds=rounds))


def against_humming(trials: Iterable[Trial], packed: Experts, locks: Tensor) -> Iterator[Case]:
    def case(x: Tensor, routing: Routing, expected: Tensor) -> Case:
        mix = few_tokens.mix if len(x) <= few_tokens.MOST_TOKENS else fp8.mix
        ours = functools.partial(mix, x, packed, routing)
        rival = functools.partial(humming.mix, x, packed, routing, locks, batch_invariant=False)
        return Case(len(x), lambda: (ours(), expected), ours, rival)

    return (case(*each) for each in trials)
