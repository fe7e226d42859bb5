"""A model in transformers that has no weights, and whose layers can still be tried."""

import contextlib
import math
import re
import zlib
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_loop_plugin.loop.scaling import LayerCall
from vllm_loop_plugin.tools.folders.config import build_config

_TOKENS = 5


class CannotExpandError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"--expand cannot write this plan exactly: {reason}. Remove --expand.")


class Skeleton:
    def __init__(self, stored: dict[str, Any]) -> None:
        if stored.get("model_type") not in CONFIG_MAPPING_NAMES:
            raise CannotExpandError(f"transformers has no {stored.get('model_type')} to try it on")
        config = build_config(stored)
        is_multimodal = config.get_text_config() is not config
        auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        with torch.device("meta"):
            self.model = getattr(transformers, auto).from_config(
                config, trust_remote_code=False, attn_implementation="eager", **options
            )
        self.decoder = self.model.eval().get_decoder()
        count = config.get_text_config().num_hidden_layers
        lists = (each for each in self.decoder.modules() if isinstance(each, nn.ModuleList))
        self.layers = next(each for each in lists if len(each) == count)
        path = next(name for name, each in self.model.named_modules() if each is self.layers)
        self.prefix = f"{path}."
        for module in self.decoder.modules():
            if hasattr(module, "chunk_size"):  # Mamba pads to it, and would take gigabytes
                module.chunk_size = _TOKENS
        parameters = self.model.named_parameters(remove_duplicate=False)
        for name, tensor in [*parameters, *self.model.named_buffers(remove_duplicate=False)]:
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, _made_up(name, tensor))

    def loaded_names(self, stored_names: Iterable[str]) -> dict[str, str]:
        """The parameter that transformers would load each stored tensor into."""
        rules, known = get_model_conversion_mapping(self.model), self.model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        prefix, names = self.model.base_model_prefix, {}
        for name in stored_names:
            new, _ = loading.rename_source_key(name, renamings, converters, prefix, known)
            names[name] = name if name in known and new not in known else new
        return names

    def calls(self) -> list[LayerCall]:
        """How the decoder calls each layer, with the same hidden states for all."""
        calls: list[LayerCall] = []
        first, outputs = self.layers[0].forward, []

        def record(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not calls:  # One layer runs, to give the form of a layer's output.
                outputs.append(first(hidden, *args, **kwargs))
            same = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
            calls.append(LayerCall((same, *args), kwargs, [same]))
            return outputs[0]

        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(mock.patch.object(layer, "forward", record))
            self.decoder(input_ids=torch.arange(_TOKENS)[None], use_cache=False)
        return calls


def _made_up(name: str, like: Tensor) -> Tensor:
    """Random values that take next to no memory: each row is the one before it, moved by one.

    They depend on the tensor's name, but not on the number of its layer.
    """
    seed = zlib.crc32(re.sub(r"\.\d+\.", ".", name, count=1).encode())
    values = torch.randn(1 + sum(like.shape), generator=torch.Generator().manual_seed(seed))
    if not like.is_floating_point():
        values = torch.ones_like(values, dtype=like.dtype)
    elif like.dim() > 1:
        values /= math.sqrt(like.shape[-1])
    else:
        values = 1 + values / 8
    tensor = values.as_strided(like.shape, (1,) * like.dim())
    return nn.Parameter(tensor, requires_grad=False) if isinstance(like, nn.Parameter) else tensor
