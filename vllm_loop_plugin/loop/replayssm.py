"""`--use-replayssm` for a looped model.

In each cache group, one layer plans a decode step for all, so it must run first. vLLM picks the one
with the lowest number. But repeats are numbered after all stored layers, and may run before some.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from vllm.forward_context import get_forward_context

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.contracts import BrokenContractError

_PLANS = "_plans_replayssm_decode"  # vLLM's flag on a layer
_ORDER = "_loop_cache_order"  # the plugin's: the layer's place among all that have a cache


def plan_in_first_visits(
    model: nn.Module, caches: list[list[str]], layers: Mapping[str, Any]
) -> None:
    """`caches` has the names of each visit's caches, and `layers` their modules."""
    names = [name for visit in caches for name in visit if hasattr(layers[name], _PLANS)]
    for place, name in enumerate(names):
        setattr(layers[name], _ORDER, place)
    with contextlib.suppress(ImportError, AttributeError):  # the check below then decides
        from vllm.v1.worker.gpu.model_states import mamba_hybrid

        patches.wrap(mamba_hybrid, "assign_replayssm_decode_planners", _assign_planners)

    def check(*_: object) -> None:
        metadata = get_forward_context().attn_metadata
        if isinstance(metadata, dict):  # the first passes have no caches yet
            check_planners([(layers[name], metadata[name]) for name in names if name in metadata])
            hook.remove()

    hook = model.register_forward_pre_hook(check)


def _assign_planners(upstream: Any, kv_cache_config: Any, layers: Mapping[str, Any]) -> None:
    upstream(kv_cache_config, layers)
    for group in kv_cache_config.kv_cache_groups:
        visits = [layers[n] for n in group.layer_names if hasattr(layers.get(n), _ORDER)]
        for place, visit in enumerate(sorted(visits, key=lambda layer: getattr(layer, _ORDER))):
            setattr(visit, _PLANS, place == 0)


def check_planners(visits: Iterable[tuple[Any, object]]) -> None:
    """Takes each layer with its attention metadata, which a cache group shares, as they run."""
    planned: set[int] = set()
    for layer, metadata in visits:
        if getattr(layer, _PLANS):
            planned.add(id(metadata))
        elif id(metadata) not in planned:
            raise BrokenContractError(
                f"{layer.prefix} would run before the layer that plans its ReplaySSM step",
                "Remove --use-replayssm.",
            )
