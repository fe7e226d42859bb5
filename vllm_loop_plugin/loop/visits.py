"""Turns a decoder's stored layers into visits that share their weights."""

import copy
from types import MethodType
from typing import Any

from torch import nn
from vllm.config import CompilationConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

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


def apply_plan(decoder: Any, plan: Plan, compilation_config: CompilationConfig) -> None:
    """Make a stock decoder, whose forward runs `layers[start_layer:end_layer]`, follow a plan."""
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
    if not any(isinstance(inner, AttentionLayerBase) for inner in module.modules()):
        return module
    visit = _shallow_copy(module)
    for key, child in module.named_children():
        visit._modules[key] = _revisit(child, rename, names, registry)
    if isinstance(module, AttentionLayerBase):
        name = names[module].replace(*rename)
        for attribute in ("layer_name", "prefix"):
            if getattr(module, attribute, None) == names[module]:
                setattr(visit, attribute, name)
        registry[name] = visit
    return visit


def _shallow_copy(module: nn.Module) -> nn.Module:
    visit = copy.copy(module)
    for key, value in vars(module).items():
        if key in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(visit)[key] = copy.copy(value)
        elif isinstance(value, MethodType) and value.__self__ is module:
            # Left bound to the original, a saved `forward` would use the original's cache.
            vars(visit)[key] = MethodType(value.__func__, visit)
    return visit
