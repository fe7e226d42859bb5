"""Checks the first load of any model that uses a class or a quantization method of the plugin."""

import weakref
from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.cpu_fixes import fix_cpu_engine
from vllm_loop_plugin.base.tuned_paths import TunedPaths, tuned_paths
from vllm_loop_plugin.checkpoint.arrivals import Arrivals, is_plugin_class
from vllm_loop_plugin.checkpoint.headers import Weights
from vllm_loop_plugin.checkpoint.tied_head import StoredHead

_loaded_once: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def prepare_engine(vllm_config: VllmConfig) -> TunedPaths:
    """Each model and quantization method of the plugin calls this while it is built."""
    patches.wrap(type(get_model_loader(vllm_config.load_config)), "load_weights", _load_completely)
    fix_cpu_engine(vllm_config)
    return tuned_paths(vllm_config)


def _uses_the_plugin(model: nn.Module) -> bool:
    methods = {type(getattr(module, "quant_method", None)) for module in model.modules()}
    return any(map(is_plugin_class, (*type(model).__mro__, *methods)))


def _load_completely(upstream: Any, loader: Any, model: Any, model_config: ModelConfig) -> None:
    """A first load must fill every parameter. A later one may be a trainer's update of a few."""
    is_draft = model_config.runner == "draft"  # A draft borrows the embedding and LM head.
    if is_draft or model in _loaded_once or not _uses_the_plugin(model):
        return upstream(loader, model, model_config)
    _loaded_once.add(model)
    head, load_weights = StoredHead(model, model_config), model.load_weights

    def load_first(weights: Weights) -> set[str] | None:
        arrivals = Arrivals(model)
        loaded = load_weights(head.watch(weights))
        head.settle(arrivals.has_arrived)
        arrivals.refuse_missing(loaded)
        return loaded

    def load_again(weights: Weights) -> set[str]:
        loaded = set(load_weights(head.watch(weights)) or ())
        names = {parameter: name for name, parameter in model.named_parameters()}
        table = head.settle(has_arrived=lambda parameter: names[parameter] in loaded)
        return loaded if table is None else loaded | {names[table]}

    wrapper = vars(model).get("load_weights")  # vLLM's own, which records names for a reload
    model.load_weights = load_first
    try:
        upstream(loader, model, model_config)
    finally:
        del model.load_weights
    if kept := load_again if head.is_the_embedding else wrapper:
        model.load_weights = kept
    return None
