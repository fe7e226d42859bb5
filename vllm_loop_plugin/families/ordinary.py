"""Ordinary decoders, looped by the `loop_settings` of their config or of `--hf-overrides`."""

from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.base import registry
from vllm_loop_plugin.base.validation import short_repr
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.loop.config_json import MISTRAL_PARAMS_TYPE, with_stored_keys
from vllm_loop_plugin.loop.family import Family, UpstreamModel
from vllm_loop_plugin.loop.plan import RANGE_KEYS

# By `model_type`, since `architectures` may say only "LoopedForCausalLM".
DECODERS = {
    "llama": UpstreamModel("LlamaForCausalLM"),
    "mistral": UpstreamModel("MistralForCausalLM"),
    # vLLM 0.36 has no Qwen2 of its own. It is Llama with a bias on q, k and v.
    "qwen2": UpstreamModel(
        "Qwen2ForCausalLM", "LlamaForCausalLM", {"qkv_bias": True, "attention_bias": False}
    ),
    "qwen3": UpstreamModel("Qwen3ForCausalLM"),
    "qwen3_moe": UpstreamModel("Qwen3MoeForCausalLM"),
    "qwen3_5": UpstreamModel("Qwen3_5ForConditionalGeneration"),
    "qwen3_5_text": UpstreamModel("Qwen3_5ForCausalLM"),
    "gemma3": UpstreamModel("Gemma3ForConditionalGeneration"),
    "gemma3_text": UpstreamModel("Gemma3ForCausalLM"),
    "minicpm3": UpstreamModel("MiniCPM3ForCausalLM", "vllm_loop_plugin.minicpm3.model:MiniCPM3"),
}


class OrdinaryDecoders(Family):
    title = "looped decoders"
    architectures = {f"Looped{model.architecture}": model for model in DECODERS.values()}

    @override
    def register(self) -> None:
        super().register()
        registry.register_model(LOOPED, self.model_class(LOOPED))

    @override
    def claims(self, config: PreTrainedConfig) -> bool:
        has_plan = getattr(config, "loop_settings", None) is not None
        return has_plan or LOOPED in (config.architectures or ()) or super().claims(config)

    @override
    def complete_config(self, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
        model_type = "mistral" if config.model_type == MISTRAL_PARAMS_TYPE else config.model_type
        if model_type not in DECODERS:
            raise ValueError(
                f"model_type is {model_type!r}, a family that cannot be looped. Remove "
                f"loop_settings and {LOOPED}, or use one of: {', '.join(DECODERS)}."
            )
        upstream = DECODERS[model_type].architecture
        self.name_class(config, f"Looped{upstream}", LOOPED, f"Looped{upstream}", upstream)
        given = getattr(config, "loop_settings", None)
        if given is None:
            raise ValueError(
                f"{LOOPED} needs loop_settings. Add it to --hf-overrides or config.json, like "
                '"loop_settings": {"start": 12, "end": 18, "eval_count": 2}.'
            )
        if isinstance(given, dict) and "slices" not in given:
            config.loop_settings = with_stored_keys(given, stored.get("loop_settings"), RANGE_KEYS)
        visits = self.plan(config).visits
        kinds = getattr(config.get_text_config(), "layer_types", None)
        if kinds and all(kinds[layer] == "linear_attention" for layer in visits):
            raise ValueError(
                f"loop_settings is {short_repr(given)}, which visits only linear-attention layers. "
                "Include at least one full-attention layer."
            )
