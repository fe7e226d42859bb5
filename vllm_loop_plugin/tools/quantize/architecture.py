"""Reads a `config.json` for the quantizer: which model it is, and its plan of visits."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto import modeling_auto

from vllm_loop_plugin import minicpm3
from vllm_loop_plugin.base.validation import invalid, one_line
from vllm_loop_plugin.checkpoint.tied_head import ties_head
from vllm_loop_plugin.features import families, family_of
from vllm_loop_plugin.loop.family import Family
from vllm_loop_plugin.loop.overrides import refuse_stray_settings
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.loop.reference import Reference
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.quantize.names import NAMES_BY_MODEL_TYPE, Names

# The families that have a `model_type` of their own, and a model in transformers to calibrate on.
_FAMILIES: dict[str, Any] = {
    family.config_class.model_type: family
    for family in families()
    if family.config_class and family.reference_type
}
# The dense decoders on which running one layer at a time has been tested.
ORDINARY_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text", "gemma3", "gemma3_text"),
    *("minicpm3", "granite", "olmo2", "phi3", "smollm3"),
)
MODEL_TYPES = (*ORDINARY_TYPES, *_FAMILIES)
# Other classes that vLLM serves these types with.
_SAME_MODEL = {
    "llama": ("MistralForCausalLM", "LLaMAForCausalLM"),
    "mistral": ("LlamaForCausalLM",),
    "minicpm3": (minicpm3.ARCHITECTURE,),
}


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig  # as it is stored
    text: PreTrainedConfig  # for transformers' unlooped language model
    reference: Reference  # what the loop adds to that model, on the meta device
    family: Family | None  # None for a model that is not looped

    @property
    def plan(self) -> Plan:
        return self.reference.plan

    @property
    def dtype(self) -> torch.dtype:
        """Of a quantized layer's 16-bit tensors."""
        is_half = (self.config.dtype or self.text.dtype) == torch.float16
        return torch.float16 if is_half else torch.bfloat16

    @property
    def unused_modules(self) -> tuple[str, ...]:
        return self.family.unused_modules if self.family else ()

    @property
    def ties_head(self) -> bool:
        return ties_head(self.reference.config)

    @cached_property
    def names(self) -> Names:
        names, reference = _names(self.config.model_type), self.reference
        return replace(
            names,
            decoder=reference.decoder_prefix or names.decoder,
            modules=(*names.modules, *dict(reference.named_children()), *self.unused_modules),
            renamed=reference.stored_names,
            computed=(*names.computed, *reference.computed_tensors),
        )

    def tower_shapes(self) -> dict[str, torch.Size]:
        """The tensors of the vision tower and its projector. Empty for a text-only model."""
        if not self.names.towers:
            return {}
        with torch.device("meta"), _blaming_the_config(self.config.model_type):
            model_class = getattr(transformers, _class_name(self.config.model_type))
            tensors = model_class(copy.deepcopy(self.config)).state_dict()
        shapes = {self.names.published(name): tensor.shape for name, tensor in tensors.items()}
        return {n: shape for n, shape in shapes.items() if n and n.startswith(self.names.towers)}

    def empty_model(self) -> Any:
        """The unlooped language model, on the meta device."""
        options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
        with torch.device("meta"), _blaming_the_config(self.config.model_type):
            text = copy.deepcopy(self.text)
            return AutoModelForCausalLM.from_config(text, trust_remote_code=False, **options).eval()

    @classmethod
    def of(cls, source: Source) -> "Architecture":
        stored, model_type = source.config, source.config.get("model_type")
        if model_type not in MODEL_TYPES:
            remedy = f"Only these can be quantized: {', '.join(MODEL_TYPES)}."
            raise invalid("config.model_type", model_type, remedy)
        config = _build_config(model_type, stored)
        text, family = config.get_text_config(), family_of(config)
        refuse_stray_settings(config, family=family)
        if family is None:
            _check_class(stored.get("architectures"), model_type)
            plan = Plan(text.num_hidden_layers, (range(text.num_hidden_layers),))
            return cls(config, text, Reference(config, plan), None)
        family.refuse_a_second_loop(config)
        served = copy.deepcopy(config)
        family.read_checkpoint(served, source.checkpoint)
        family.complete_config(served, stored)
        with torch.device("meta"):
            reference = family.reference(served)
        if text.model_type in _FAMILIES:
            text = _in_transformers_terms(reference)
        return cls(config, text, reference, family)


def _reference_type(model_type: str) -> str:
    return _FAMILIES[model_type].reference_type if model_type in _FAMILIES else model_type


def _names(model_type: str) -> Names:
    return NAMES_BY_MODEL_TYPE.get(_reference_type(model_type), Names())


def _class_name(model_type: str) -> str:
    """The name of the model's class in transformers."""
    has_tower, model_type = _names(model_type).towers, _reference_type(model_type)
    if has_tower:
        return modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def _in_transformers_terms(reference: Reference) -> PreTrainedConfig:
    """A family's own config, as one of its `reference_type`."""
    model_type = _reference_type(reference.config.model_type)
    # The padding token plays no part, and a published one may lie beyond the vocabulary.
    changes = {"model_type": model_type, "pad_token_id": None, **reference.decoder_settings()}
    return _build_config(model_type, reference.config.to_dict() | changes)


def _check_class(named: object, model_type: str) -> None:
    """vLLM builds the class in `architectures`, so that must be the model that is calibrated."""
    own = _class_name(model_type)
    allowed = (own, *_SAME_MODEL.get(model_type, ()))
    if not (isinstance(named, list) and named and named[0] in allowed):
        remedy = f'Only {own} can be quantized. If the model is one, set it to ["{own}"].'
        raise invalid("config.architectures", named, remedy)


@contextlib.contextmanager
def _blaming_the_config(model_type: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers has no one class for a wrong value
        cause = f"{type(error).__name__}: {one_line(error, 300)}"
        raise ValueError(
            f"config.json is no valid {model_type} config ({cause}). Correct it, or download it "
            "again."
        ) from None


def _build_config(model_type: str, stored: dict[str, Any]) -> PreTrainedConfig:
    family = _FAMILIES.get(model_type)
    config_class = family.config_class if family else CONFIG_MAPPING[model_type]
    with _blaming_the_config(model_type):
        config = config_class.from_dict(copy.deepcopy(stored))
    if model_type == "minicpm3":  # transformers wants a factor, which the published file lacks
        rope, longest = config.rope_parameters, config.max_position_embeddings
        rope.setdefault("factor", longest / rope.get("original_max_position_embeddings", longest))
    return config
