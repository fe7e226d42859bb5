"""Finds a model's list of layers, whatever its name, and gives its decoder another list."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase


class CannotLoopError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"This is a family that cannot be looped: {reason}. Remove loop_settings.")
        self.reason = reason


def cache_holders(module: nn.Module) -> list[nn.Module]:
    """The attention and Mamba layers in a module. Each has a KV cache or a recurrent state."""
    return [inner for inner in module.modules() if isinstance(inner, AttentionLayerBase)]


def names_in_forward(layer_class: type) -> set[str]:
    """The attributes that `forward` names, also through the layer's other methods."""
    names, pending = set(), {"forward"}
    while pending:
        names.add(name := pending.pop())
        if inspect.isfunction(method := getattr(layer_class, name, None)):
            pending |= set(inspect.unwrap(method).__code__.co_names) - names
    return names


class LayerList(NamedTuple):
    """The place of a model's layers."""

    decoder: Any  # the module whose forward runs them
    attribute: str = "layers"

    @property
    def layers(self) -> Any:
        return getattr(self.decoder, self.attribute)

    @classmethod
    def find(cls, model: nn.Module, num_layers: int) -> "LayerList":
        """The list that has an entry for each stored layer, and all of the model's caches."""
        holders = set(cache_holders(model))
        for module in model.modules():
            for name, child in module.named_children():
                is_full = isinstance(child, nn.ModuleList) and len(child) == num_layers
                if is_full and holders and holders == set(cache_holders(child)):
                    return cls(module, name)
        raise CannotLoopError("it has no list of num_hidden_layers layers with all its caches")

    def replace(self, layers: nn.ModuleList, stored_indices: Sequence[int]) -> None:
        """Makes the decoder run all of `layers`, which stand for these stored layers."""
        decoder, num_stored = self.decoder, len(self.layers)
        setattr(decoder, self.attribute, layers)
        decoder.start_layer, decoder.end_layer = 0, len(layers)
        if isinstance(decoder, PreTrainedModel):
            # transformers cuts the list at `num_hidden_layers`, without an error, and looks up each
            # layer's kind by its position. All other modules keep the stored config.
            decoder.config = config = copy.copy(decoder.config)
            for key, value in vars(config).items():
                if isinstance(value, list) and len(value) == num_stored:
                    vars(config)[key] = [value[index] for index in stored_indices]
            config.num_hidden_layers = len(layers)

    @contextlib.contextmanager
    def replaced(self, layers: nn.ModuleList, stored_indices: Sequence[int]) -> Iterator[None]:
        stored, attributes = self.layers, dict(vars(self.decoder))
        try:
            self.replace(layers, stored_indices)
            yield
        finally:
            vars(self.decoder).clear()
            vars(self.decoder).update(attributes)
            setattr(self.decoder, self.attribute, stored)
