"""What a `config.json` means to the quantizer: which model, in which order of layers."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from vllm_loop_plugin.checkpoint.fields import Fields
from vllm_loop_plugin.checkpoint.sensenova import RouterSettings, SenseNovaLoopConfig
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.models.families import FAMILIES, SENSENOVA_MODEL_TYPE
from vllm_loop_plugin.models.loop_config import asks_for_a_loop, complete_config, plan_of

# The format has no experts.
_LOOPABLE = tuple(name for name in FAMILIES if not name.endswith("_moe"))
MODEL_TYPES = (*_LOOPABLE, SENSENOVA_MODEL_TYPE, "granite", "olmo2", "phi3", "smollm3")


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig
    plan: Plan
    routers: RouterSettings | None
    dtype: torch.dtype  # of the 16-bit tensors to be written

    @property
    def text(self) -> PreTrainedConfig:
        return self.config.get_text_config()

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
        dtype = torch.float16 if (config.dtype or text.dtype) == torch.float16 else torch.bfloat16
        return cls(config, plan, routers, dtype)


@contextlib.contextmanager
def _blaming_the_config(model_type: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers has no one class for a wrong value
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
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
