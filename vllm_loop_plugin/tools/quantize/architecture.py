"""Reads a `config.json` for the quantizer: which model it is, and its plan of visits."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_loop_plugin import minicpm3
from vllm_loop_plugin.base.validation import invalid, one_line
from vllm_loop_plugin.families.ordinary import DECODERS
from vllm_loop_plugin.features import families, family_of
from vllm_loop_plugin.loop.family import Family
from vllm_loop_plugin.loop.overrides import refuse_stray_settings
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.quantize.names import NAMES_BY_MODEL_TYPE, Names

# The families that have a `model_type` of their own, and a model in transformers to calibrate on.
_FAMILIES: dict[str, Any] = {
    family.config_class.model_type: family
    for family in families()
    if family.config_class and family.reference_type
}
# MoE models cannot be quantized to this format.
_DENSE_DECODERS = tuple(name for name in DECODERS if not name.endswith("_moe"))
MODEL_TYPES = (*_DENSE_DECODERS, *_FAMILIES, "granite", "olmo2", "phi3", "smollm3")
# Other classes that vLLM serves these types with.
_SAME_MODEL = {
    "llama": ("MistralForCausalLM", "LLaMAForCausalLM"),
    "mistral": ("LlamaForCausalLM",),
    "minicpm3": (minicpm3.ARCHITECTURE,),
}


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig
    plan: Plan
    family: Family | None  # None for a model that is not looped
    served: PreTrainedConfig  # a copy of `config`, as the family has completed it for vLLM
    dtype: torch.dtype  # of the tensors that are written unquantized

    @property
    def text(self) -> PreTrainedConfig:
        return self.config.get_text_config()

    @property
    def names(self) -> Names:
        return NAMES_BY_MODEL_TYPE.get(_reference_type(self.config.model_type), Names())

    @property
    def unused_modules(self) -> tuple[str, ...]:
        return self.family.unused_modules if self.family else ()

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
    def parse(cls, stored: dict[str, Any]) -> "Architecture":
        model_type = stored.get("model_type")
        if model_type not in MODEL_TYPES:
            remedy = f"Only these can be quantized: {', '.join(MODEL_TYPES)}."
            raise invalid("config.model_type", model_type, remedy)
        config = _build_config(model_type, stored)
        text, family, served = config.get_text_config(), family_of(config), copy.deepcopy(config)
        refuse_stray_settings(config, family=family)
        if family is None:
            _check_class(stored.get("architectures"), model_type)
            plan = Plan(text.num_hidden_layers, (range(text.num_hidden_layers),))
        else:
            family.complete_config(served, stored)
            plan = family.plan(served)
        dtype = torch.float16 if (config.dtype or text.dtype) == torch.float16 else torch.bfloat16
        return cls(config, plan, family, served, dtype)


def _reference_type(model_type: str) -> str:
    return _FAMILIES[model_type].reference_type if model_type in _FAMILIES else model_type


def _class_name(model_type: str) -> str:
    """The name of the model's class in transformers."""
    model_type = _reference_type(model_type)
    if model_type in DECODERS:
        return DECODERS[model_type].architecture
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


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
