"""What the engine would make of a checkpoint's config."""

import re
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from vllm_loop_plugin.base.validation import invalid, is_integer
from vllm_loop_plugin.families.ordinary import DECODERS
from vllm_loop_plugin.families.sensenova import UPSTREAM
from vllm_loop_plugin.families.sensenova.config import RouterSettings, SenseNovaLoopConfig
from vllm_loop_plugin.families.sensenova.family import SenseNova
from vllm_loop_plugin.features import family_of
from vllm_loop_plugin.loop.overrides import refuse_stray_settings
from vllm_loop_plugin.loop.plan import MAX_VISITS, Plan
from vllm_loop_plugin.quantization import NUNCHAKU
from vllm_loop_plugin.quantization.fp4.detection import (
    MODELOPT_FILE,
    fp4_dialect,
    stored_quantization,
)
from vllm_loop_plugin.quantization.fp4.producers.dialects import Dialect
from vllm_loop_plugin.speech.omni_config import OMNI, speaking_config
from vllm_loop_plugin.speech.weights import code2wav_name, talker_name
from vllm_loop_plugin.tools.inspect.source import Source

# With these kinds of RoPE, `max_position_embeddings` already includes the factor.
_SCALED_ROPES = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


@dataclass(frozen=True)
class Model:
    kind: str
    config: PreTrainedConfig
    text: Any  # the decoder's config
    plan: Plan
    quantization: dict[str, Any]
    fp4: Dialect | None  # where `loop_fp4` reads it
    routers: RouterSettings | None = None
    architecture: str | None = None  # transformers' class, where the plugin accounts for tensors

    @property
    def is_talker(self) -> bool:
        return self.config.model_type == OMNI

    @property
    def is_sensenova(self) -> bool:
        return isinstance(family_of(self.config), SenseNova)

    @property
    def is_looped(self) -> bool:
        return family_of(self.config) is not None

    @property
    def needs_the_plugin(self) -> bool:
        has_our_method = self.fp4 or self.quantization.get("quant_method") == NUNCHAKU
        is_minicpm3 = self.config.model_type == "minicpm3"
        return bool(self.is_looped or self.is_talker or is_minicpm3 or has_our_method)

    @property
    def longest_request(self) -> int:
        """As vLLM derives it."""
        has_own = getattr(self.text, "model_max_length", None)
        key = "model_max_length" if has_own else "max_position_embeddings"
        factor = 1 if "gemma3" in self.text.model_type else _rope_factor(self.text)
        return int(_field(self.text, key, 1 << 40) * factor)

    def is_unused(self, name: str) -> bool:
        """Whether a start with no draft leaves a tensor on disk."""
        if self.is_talker:
            return not (talker_name(name) or code2wav_name(name))
        if layer := re.match(r"(?:model\.|language_model\.)*layers\.(\d+)\.", name):
            index = int(layer[1])
            return index < self.plan.num_stored and all(index not in s for s in self.plan.slices)
        is_tied = any(getattr(c, "tie_word_embeddings", False) for c in (self.config, self.text))
        return name.startswith("mtp.") or ".loop_gate." in name or (is_tied and "lm_head." in name)


def _field(config: Any, name: str, most: int) -> int:
    value: Any = getattr(config, name, None)
    if not (is_integer(value) and 1 <= value <= most):
        raise invalid(f"config.{name}", value, f"Set it to an integer from 1 to {most}.")
    return value


def _rope_factor(text: Any) -> float:
    rope, factor = getattr(text, "rope_parameters", None) or {}, None
    for each in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        if each.get("rope_type", each.get("type")) not in _SCALED_ROPES:
            factor = each.get("factor", factor)
    if not (isinstance(factor or 1, int | float) and 0 < (factor or 1) < 1e300):
        raise invalid("rope_parameters.factor", factor, "Set it to a finite number above 0.")
    return factor or 1


def _override(config: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    """As `--hf-overrides`: an inner config is updated, and any other value replaced."""
    for key, value in overrides.items():
        inner = getattr(config, key, None)
        if isinstance(inner, PreTrainedConfig) and isinstance(value, dict):
            _override(inner, value)
        else:
            setattr(config, key, value)


def _read_config(source: Source, overrides: dict[str, Any]) -> PreTrainedConfig:
    stored = source.config()
    if stored.get("quantization_config") is None and (beside := source.json(MODELOPT_FILE)):
        stored["quantization_config"] = beside
    kind = stored.get("model_type")
    known = CONFIG_MAPPING[kind] if isinstance(kind, str) and kind in CONFIG_MAPPING else None
    config_class = SenseNovaLoopConfig if kind == SenseNovaLoopConfig.model_type else known
    try:
        config = (config_class or PreTrainedConfig).from_dict(stored)
        _override(config.talker_config.text_config if kind == OMNI else config, overrides)
    except Exception as error:  # transformers' validators raise types of their own
        raise ValueError(f"transformers refuses the config: {error}") from None
    return config


def read_model(source: Source, overrides: dict[str, Any]) -> Model:
    config = _read_config(source, overrides)
    quantization, family = stored_quantization(config, source.json), DECODERS.get(config.model_type)
    formats = (quantization, fp4_dialect(quantization, config.model_type))
    looped = family_of(config)
    refuse_stray_settings(config, overrides, looped)
    if looped is not None:
        looped.complete_config(config, source.config())
        parts = (config, config.get_text_config(), looped.plan(config), *formats)
        if isinstance(looped, SenseNova):
            return Model(looped.title, *parts, RouterSettings.of(config), UPSTREAM)
        assert family is not None
        return Model(f"{config.model_type}, looped", *parts, None, family.architecture)

    speaks = config.model_type == OMNI
    if speaks:
        speaking_config(source.config(), source.model)
    text = config.talker_config.text_config if speaks else config.get_text_config()
    if not hasattr(text, "num_hidden_layers") or not hasattr(text, "num_attention_heads"):
        raise ValueError(f"{source.model} is a {config.model_type!r} model, which is no decoder.")
    layers = _field(text, "num_hidden_layers", MAX_VISITS)
    kind = "Qwen3-Omni's Talker" if speaks else f"{config.model_type}, not looped"
    plan = Plan(layers, (range(layers),))
    return Model(kind, config, text, plan, *formats, None, family.architecture if family else None)
