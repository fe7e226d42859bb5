"""The stored layers that a plan never visits. They get neither weights nor a cache."""

from typing import Any

from torch import nn
from vllm.config import CompilationConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_loop_plugin.loop.decoder import cache_holders
from vllm_loop_plugin.loop.plan import Plan


def drop_skipped_layers(
    model: nn.Module, stored: nn.ModuleList, plan: Plan, compilation: CompilationConfig
) -> None:
    """Removes them from each list that the model still has, so that their memory is freed."""
    visited = nn.ModuleList(stored[index] for index in set(plan.visits))
    _require_each_kind_of_cache(stored, visited)
    skipped = {module for layer in stored for module in layer.modules()} - set(visited.modules())
    registry = compilation.static_forward_context
    for name in [name for name, module in registry.items() if module in skipped]:
        del registry[name]

    def is_skipped(entry: Any) -> bool:
        return isinstance(entry, nn.Module) and entry in skipped

    for module in set(model.modules()) - skipped:
        for name, entries in [*module.named_children(), *vars(module).items()]:
            if isinstance(entries, nn.ModuleList):
                for index in [index for index, entry in enumerate(entries) if is_skipped(entry)]:
                    entries[index] = PPMissingLayer()
            elif isinstance(entries, list) and any(map(is_skipped, entries)):
                entries[:] = [entry for entry in entries if not is_skipped(entry)]
                if name == "moe_layers":  # vLLM's load balancer sizes its tables by this count
                    vars(module)["num_moe_layers"] = len(entries)


def _require_each_kind_of_cache(stored: nn.Module, visited: nn.Module) -> None:
    """vLLM sets a hybrid model up by its config, and then expects to find both kinds."""

    def kinds(layers: nn.Module) -> set[str]:
        holders = cache_holders(layers)
        return {"recurrent" if isinstance(each, MambaBase) else "attention" for each in holders}

    if lacking := kinds(stored) - kinds(visited):
        raise ValueError(
            f"loop_settings skips all {min(lacking)} layers of this model, or of a pipeline stage. "
            "Include at least one of them."
        )
