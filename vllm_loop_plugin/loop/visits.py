"""Turns a decoder's stored layers into visits that share their weights."""

import copy
from types import MethodType
from typing import Any

from torch import nn
from vllm.config import CompilationConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.loop.plan import Plan

_REPEAT = "repeat_"


class Visits(nn.ModuleList):
    """Layers in the order they run.

    A layer's first visit keeps its stored number as its name, so checkpoints and adapters
    find it. Repeats have names that no checkpoint uses.
    """

    def __getitem__(self, position: Any) -> Any:
        return list(self._modules.values())[position]


def is_repeat(module_path: str) -> bool:
    return f".{_REPEAT}" in module_path


def apply_plan(decoder: Any, plan: Plan, compilation_config: CompilationConfig) -> list[list[str]]:
    """Make a stock decoder, whose forward runs `layers[start_layer:end_layer]`, follow a plan.

    Returns the names of each visit's caches.
    """
    stored = list(decoder.layers)
    # vLLM allocates one cache for each cache holder in this table.
    registry = compilation_config.static_forward_context
    names = {module: name for name, module in registry.items()}
    visits, unvisited, repeats = Visits(), set(range(len(stored))), 0
    for layer in plan.visits:
        if layer in unvisited:
            unvisited.remove(layer)
            visits.add_module(str(layer), stored[layer])
            continue
        # A cache's name holds one number. Another word keeps it apart from a draft's layers.
        rename = (f"layers.{layer}.", f"repeats.{len(stored) + repeats}.")
        visits.add_module(f"{_REPEAT}{repeats}", _revisit(stored[layer], rename, names, registry))
        repeats += 1
    for layer in unvisited:
        for name in filter(None, map(names.get, stored[layer].modules())):
            del registry[name]
            if name in compilation_config.static_all_moe_layers:
                compilation_config.static_all_moe_layers.remove(name)
    decoder.layers, decoder.end_layer = visits, len(visits)
    names = {module: name for name, module in registry.items()}
    return [[names[holder] for holder in _cache_holders(visit)] for visit in visits]


def share_cache_scales(visits: Visits, plan: Plan) -> None:
    """Gives repeats their stored layer's copies of the cache scales that vLLM keeps on the host.

    A layerwise reload renews those only in the layer that the checkpoint names.
    """
    for layer, visit in zip(plan.visits, visits, strict=True):
        stored = visits.get_submodule(str(layer))
        for source, holder in zip(_cache_holders(stored), _cache_holders(visit), strict=True):
            scales = (key for key in vars(source) if key.endswith(("_scale_float", "_scale_cpu")))
            vars(holder).update({key: vars(source)[key] for key in scales})


def _cache_holders(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, AttentionLayerBase)]


def _revisit(
    module: nn.Module,
    rename: tuple[str, str],
    names: dict[nn.Module, str],
    registry: dict[str, Any],
) -> nn.Module:
    """Copy the modules on the way to each cache holder, and share every other.

    Sharing modules rather than parameters matters: quantization replaces parameters after
    loading, once per module.
    """
    if not _cache_holders(module):
        return module
    visit = _shallow_copy(module)
    for key, child in module.named_children():
        visit._modules[key] = _revisit(child, rename, names, registry)
    if isinstance(module, AttentionLayerBase):
        stored_name, name = names[module], names[module].replace(*rename)
        if name in registry:
            raise BrokenContractError(f"a repeat of {stored_name} has no cache name of its own")
        for attribute in _attributes_naming(module, stored_name):
            setattr(visit, attribute, name)
        # The copies share their back end, so it must not know which layer it serves.
        if hasattr(module, "impl") and _attributes_naming(module.impl, stored_name, module):
            raise BrokenContractError(f"the attention back end of {stored_name} is tied to it")
        registry[name] = visit
    return visit


def _attributes_naming(owner: object, name: str, module: nn.Module | None = None) -> list[str]:
    """The attributes that hold a cache's name or, if it is given, the cache's layer."""
    return [
        key
        for key, value in vars(owner).items()
        if (isinstance(value, str) and value == name) or (module is not None and value is module)
    ]


def _shallow_copy(module: nn.Module) -> nn.Module:
    visit = copy.copy(module)
    # A reload renews the stored layer's parameters in place, and these are the same objects.
    vars(visit)["_skip_layerwise_reload"] = True
    for key, value in vars(module).items():
        if key in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(visit)[key] = copy.copy(value)
        elif isinstance(value, MethodType) and value.__self__ is module:
            # Left bound to the original, a saved `forward` would use the original's cache.
            vars(visit)[key] = MethodType(value.__func__, visit)
    return visit
