"""Turns a decoder's stored layers into visits that share their weights."""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from vllm.config import CompilationConfig
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.loop.decoder import LayerList, cache_holders
from vllm_loop_plugin.loop.plan import Between, Plan, Visit

# Maps the (hidden_states, residual) that one pass returns to those that the next pass takes.
PassBoundary = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]

_REPEAT = "repeat_"
_LAYER_NUMBER = re.compile(r"\w+\.\d+\b")  # with its list's name, as in "layers.3" or "h.3"


class Steps(nn.ModuleList):
    """The modules of a plan's steps, in the order they run.

    A layer's first visit keeps its stored number as its name, so checkpoints and adapters
    find it. The other steps have names that no checkpoint uses.
    """

    is_loading = False

    def __getitem__(self, position: Any) -> Any:
        if self.is_loading and str(position) in self._modules:  # a loader means the stored layer
            return self._modules[str(position)]
        return list(self._modules.values())[position]


class _BetweenPasses(nn.Module):
    """Lets the upstream decoder call a `PassBoundary` as if it were a layer."""

    boundary: PassBoundary

    def __init__(self, boundary: PassBoundary | None) -> None:
        super().__init__()
        # Not registered as a submodule: its weights keep the names that they have in the decoder.
        vars(self)["boundary"] = boundary

    def forward(self, positions: Tensor, hidden_states: Tensor, residual: Tensor) -> Any:
        return self.boundary(hidden_states, residual)


def apply_plan(
    place: LayerList,
    plan: Plan,
    compilation: CompilationConfig,
    boundary: PassBoundary | None = None,
    stage: range | None = None,
) -> list[list[str]]:
    """Makes a decoder that runs its list of layers in order follow a plan.

    `stage` are the stored layers of this pipeline stage. Returns the names of each visit's caches.
    """
    stored = list(place.layers)
    stage = stage or range(len(stored))
    # A cache's name must be unique over all stages.
    earlier, plan = plan.within(range(stage.start)).visits, plan.within(stage)
    # The Transformers backend hands a later stage its input in a hook on the stage's first layer.
    entry_hooks = _swap_pre_hooks(stored[stage.start], [OrderedDict(), OrderedDict()])
    # vLLM allocates one cache for each attention or Mamba layer in this table.
    registry = compilation.static_forward_context
    names = {module: name for name, module in registry.items()}
    steps, repeats = Steps(), len(earlier) - len(set(earlier))
    for step in plan.steps:
        if isinstance(step, Between):
            steps.add_module(f"between_{len(steps)}", _BetweenPasses(boundary))
        elif step.pass_index == 0:
            steps.add_module(str(step.layer), stored[step.layer])
        else:
            visit = _revisit(stored[step.layer], len(stored) + repeats, names, registry)
            steps.add_module(f"{_REPEAT}{repeats}", visit)
            repeats += 1
    _swap_pre_hooks(steps[0], entry_hooks)
    place.replace(steps, plan.visits)
    if stage.stop < len(stored) and not isinstance(place.decoder, PreTrainedModel):
        # Some decoders, such as Flint's, take `end_layer == len(layers)` to mean the last stage.
        steps.add_module("later_stages", PPMissingLayer())
    names = {module: name for name, module in registry.items()}
    return [[names[each] for each in cache_holders(visit)] for _, visit in visits_in(steps, plan)]


def _swap_pre_hooks(layer: nn.Module, tables: list[Any]) -> list[Any]:
    names = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
    old = [vars(layer)[name] for name in names]
    vars(layer).update(zip(names, tables, strict=True))
    return old


def visits_in(steps: Steps, plan: Plan) -> list[tuple[Visit, nn.Module]]:
    pairs = zip(plan.steps, steps, strict=False)  # an entry for later stages may follow
    return [(step, module) for step, module in pairs if isinstance(step, Visit)]


def share_cache_scales(steps: Steps, plan: Plan) -> None:
    """Copies the KV cache scales that vLLM keeps on the CPU from each layer to its repeats.

    A layerwise reload renews those only in the layer that the checkpoint names.
    """
    for step, visit in visits_in(steps, plan):
        stored = steps.get_submodule(str(step.layer))
        for source, holder in zip(cache_holders(stored), cache_holders(visit), strict=True):
            scales = (key for key in vars(source) if key.endswith(("_scale_float", "_scale_cpu")))
            vars(holder).update({key: vars(source)[key] for key in scales})


def _revisit(
    layer: nn.Module, number: int, names: dict[nn.Module, str], registry: dict[str, Any]
) -> nn.Module:
    """Copies the modules on the path to each attention or Mamba layer, and shares all others.

    Sharing modules rather than parameters matters: quantization replaces parameters after
    loading, once per module.
    """
    on_path = (module for module in layer.modules() if module is layer or cache_holders(module))
    copies = {module: shallow_copy(module) for module in on_path}
    # The cache's number replaces the layer's. "repeats" keeps the name apart from a draft model's
    # layers, which are also numbered after the stored ones.
    renamed = {
        names[module]: _LAYER_NUMBER.sub(f"repeats.{number}", names[module], count=1)
        for module in copies
        if module in names
    }
    replacements: dict[Any, Any] = {**copies, **renamed}
    for module, visit in copies.items():
        for table in (visit._modules, vars(visit)):
            for key, value in table.items():
                if isinstance(value, str | nn.Module):
                    table[key] = replacements.get(value, value)
        if (stored_name := names.get(module)) is None:
            continue
        if renamed[stored_name] in registry:
            raise BrokenContractError(f"a repeat of {stored_name} has no cache name of its own")
        # The copies share their back end, so it must not know which layer it serves.
        for value in vars(module.impl).values() if hasattr(module, "impl") else ():
            if value is module or (isinstance(value, str) and value == stored_name):
                raise BrokenContractError(f"the attention back end of {stored_name} is tied to it")
        registry[renamed[stored_name]] = visit
    return copies[layer]


def shallow_copy(module: nn.Module) -> nn.Module:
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
