"""The architecture names, and the families of ordinary models that can be looped."""

from dataclasses import dataclass, field

LOOPED = "LoopedForCausalLM"
SENSENOVA = ("SenseNovaLoopForConditionalGeneration", "Qwen3_5LoopForConditionalGeneration")
SENSENOVA_MODEL_TYPE = "sensenova_loop"
SENSENOVA_BASE = "Qwen3_5ForConditionalGeneration"
GPT_OSS, GPT_OSS_BASE = "Fp4GptOssForCausalLM", "GptOssForCausalLM"
MINICPM3, MINICPM3_BASE = "LatentMiniCPM3ForCausalLM", "MiniCPM3ForCausalLM"
MTP, MTP_BASE = "SenseNovaLoopMTP", "Qwen3_5MTP"
TALKER_CONFIG_FORMAT = "qwen3_omni_talker"
# vLLM prefers a Mistral checkpoint's params.json, and gives it this model type.
MISTRAL_PARAMS_TYPE = "transformer"


@dataclass(frozen=True)
class Family:
    """A model whose forward runs `layers` in order, and whose layers share no state."""

    architecture: str
    # Another architecture or "module:class" to build on, and config fields that it needs.
    built_on: str | None = None
    config: dict[str, object] = field(default_factory=dict)

    @property
    def looped(self) -> str:
        return f"Looped{self.architecture}"


# By `model_type`, since `architectures` says only "LoopedForCausalLM".
FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM"),
    # vLLM 0.36 has no Qwen2 of its own. It is Llama with a bias on q, k and v.
    "qwen2": Family(
        "Qwen2ForCausalLM",
        built_on="LlamaForCausalLM",
        config={"qkv_bias": True, "attention_bias": False},
    ),
    "qwen3": Family("Qwen3ForCausalLM"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM"),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration"),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM"),
    "gemma3": Family("Gemma3ForConditionalGeneration"),
    "gemma3_text": Family("Gemma3ForCausalLM"),
    "minicpm3": Family(MINICPM3_BASE, built_on="vllm_loop_plugin.minicpm3.model:MiniCPM3"),
}
ARCHITECTURES = frozenset([LOOPED, *SENSENOVA, *(family.looped for family in FAMILIES.values())])


def family_of(model_type: str) -> Family | None:
    return FAMILIES.get("mistral" if model_type == MISTRAL_PARAMS_TYPE else model_type)
