"""What a `config.json` means to the quantizer: which model, in which order of layers."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_loop_plugin.base.validation import Fields, one_line
from vllm_loop_plugin.families.sensenova.config import RouterSettings, SenseNovaLoopConfig
from vllm_loop_plugin.loop.config import asks_for_a_loop, complete_config, plan_of
from vllm_loop_plugin.loop.family import FAMILIES, MINICPM3, SENSENOVA_BASE, SENSENOVA_MODEL_TYPE
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.quantize.names import Names, names_of

# The format has no experts.
_LOOPABLE = tuple(name for name in FAMILIES if not name.endswith("_moe"))
MODEL_TYPES = (*_LOOPABLE, SENSENOVA_MODEL_TYPE, "granite", "olmo2", "phi3", "smollm3")
# Other classes that vLLM serves these types with.
_SAME_MODEL = {
    "llama": ("MistralForCausalLM", "LLaMAForCausalLM"),
    "mistral": ("LlamaForCausalLM",),
    "minicpm3": (MINICPM3,),
}


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig
    plan: Plan
    routers: RouterSettings | None
    dtype: torch.dtype  # of the 16-bit tensors to be written

    @property
    def text(self) -> PreTrainedConfig:
        return self.config.get_text_config()

    @property
    def names(self) -> Names:
        return names_of(self.config.model_type)

    @property
    def is_tied(self) -> bool:
        return any(getattr(each, "tie_word_embeddings", False) for each in (self.config, self.text))

    def tower_shapes(self) -> dict[str, torch.Size]:
        """The tensors of the vision tower and its projector. Empty for a model of text alone."""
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
        fields, model_type = Fields("config", stored), stored.get("model_type")
        if model_type not in MODEL_TYPES:
            fields.refuse("model_type", f"Only these can be quantized: {', '.join(MODEL_TYPES)}.")
        config = _build_config(model_type, stored)
        text, routers = config.get_text_config(), None
        plan = Plan(text.num_hidden_layers, (range(text.num_hidden_layers),))
        if asks_for_a_loop(config, overrides={}):
            served = copy.deepcopy(config)  # which is then named and set up for vLLM's classes
            complete_config(served, stored)
            plan, routers = plan_of(served), RouterSettings.of(served)
        else:
            _check_class(fields, model_type)
        dtype = torch.float16 if (config.dtype or text.dtype) == torch.float16 else torch.bfloat16
        return cls(config, plan, routers, dtype)


def _class_name(model_type: str) -> str:
    if model_type == SENSENOVA_MODEL_TYPE:
        return SENSENOVA_BASE
    if model_type in FAMILIES:
        return FAMILIES[model_type].architecture
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def _check_class(fields: Fields, model_type: str) -> None:
    """vLLM builds the class in `architectures`, so that must be the model that is calibrated."""
    own, named = _class_name(model_type), fields.values.get("architectures")
    allowed = (own, *_SAME_MODEL.get(model_type, ()))
    if not (isinstance(named, list) and named and named[0] in allowed):
        remedy = f'Only {own} can be quantized. If the model is one, set it to ["{own}"].'
        fields.refuse("architectures", remedy)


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
    is_ours = model_type == SENSENOVA_MODEL_TYPE
    config_class = SenseNovaLoopConfig if is_ours else CONFIG_MAPPING[model_type]
    with _blaming_the_config(model_type):
        config = config_class.from_dict(copy.deepcopy(stored))
    if model_type == "minicpm3":  # transformers wants a factor, which the published file lacks
        rope, longest = config.rope_parameters, config.max_position_embeddings
        rope.setdefault("factor", longest / rope.get("original_max_position_embeddings", longest))
    return config
