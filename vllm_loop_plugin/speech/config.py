"""`--config-format qwen3_omni_talker`: the Talker's part of a Qwen3-Omni `config.json`.

vLLM's own parser keeps only the Thinker's part.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.transformers_utils.config import register_config_parser
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from vllm_loop_plugin.base.validation import invalid, short_repr
from vllm_loop_plugin.speech import TALKER, TALKER_CONFIG_FORMAT

OMNI = "qwen3_omni_moe"
MAX_FRAMES = 4096  # 328 s, the publisher's limit

_BACKBONE_KEYS = (
    "vocab_size",
    "hidden_size",
    "hidden_act",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "attention_bias",
    "num_experts",
    "num_experts_per_tok",
    "norm_topk_prob",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
_TEXT_TOKENS = ("im_start", "im_end", "user", "assistant", "tts_pad", "tts_bos", "tts_eos")
_MEDIA = ("audio", "image", "video")
_CODEC_TOKENS = ("pad", "bos", "nothink", "think_bos", "think_eos")


@dataclass(frozen=True)
class SpeechConfig:
    """The settings of the code predictor, Code2Wav and the prompt, beside the backbone's."""

    num_codebooks: int
    codebook_size: int
    text_vocab_size: int
    thinker_hidden_size: int
    voices: dict[str, int]
    text_tokens: dict[str, int]
    media_tokens: dict[str, int]  # the Thinker's placeholders
    codec_tokens: dict[str, int]
    predictor: dict[str, Any]
    code2wav: dict[str, Any]

    @classmethod
    def of(cls, hf_config: Any) -> "SpeechConfig":
        return cls(**hf_config.speech)


def is_talker(model_config: Any) -> bool:
    return TALKER in model_config.architectures


@register_config_parser(TALKER_CONFIG_FORMAT)
class TalkerConfigParser(ConfigParserBase):
    @override
    def parse(
        self,
        model: str | Path,
        trust_remote_code: bool,
        revision: str | None = None,
        code_revision: str | None = None,
        **kwargs: Any,
    ) -> tuple[dict[str, Any], PreTrainedConfig]:
        stored, _ = PreTrainedConfig.get_config_dict(
            model, revision=revision, token=kwargs.get("token")
        )
        return stored, talker_config(stored, str(model))


def talker_config(stored: dict[str, Any], name: str) -> PreTrainedConfig:
    """Returns the backbone's config as a Qwen3-MoE's, with a `SpeechConfig` under `speech`."""
    from transformers import Qwen3MoeConfig

    omni = _speaking_config(stored, name)
    talker, backbone = omni.talker_config, omni.talker_config.text_config
    predictor = talker.code_predictor_config
    speech = SpeechConfig(
        num_codebooks=talker.num_code_groups,
        codebook_size=predictor.vocab_size,
        text_vocab_size=omni.thinker_config.text_config.vocab_size,
        thinker_hidden_size=talker.thinker_hidden_size,
        voices={voice.lower(): code for voice, code in talker.speaker_id.items()},
        text_tokens={token: getattr(omni, f"{token}_token_id") for token in _TEXT_TOKENS},
        media_tokens={kind: getattr(omni.thinker_config, f"{kind}_token_id") for kind in _MEDIA},
        codec_tokens={token: getattr(talker, f"codec_{token}_id") for token in _CODEC_TOKENS}
        | {"eos": talker.codec_eos_token_id},
        predictor=predictor.to_dict(),
        code2wav=omni.code2wav_config.to_dict(),
    )
    rope = backbone.rope_parameters
    config = Qwen3MoeConfig(
        **{key: getattr(backbone, key) for key in _BACKBONE_KEYS},
        head_dim=getattr(backbone, "head_dim", None),
        rope_parameters={"rope_type": "default", "rope_theta": rope["rope_theta"]},
        architectures=[TALKER],
        dtype=omni.dtype or "bfloat16",
        tie_word_embeddings=False,
        speech=asdict(speech),
        capture_layers=[],
    )
    axes = {"mrope_section": rope["mrope_section"], "mrope_interleaved": True}
    config.ignore_keys_at_rope_validation = set(axes)
    config.rope_parameters |= axes
    return config


def _speaking_config(stored: dict[str, Any], name: str) -> Any:
    """Checks the config first, since transformers would fill a missing part with defaults."""
    from transformers import Qwen3OmniMoeConfig

    parts = ("thinker_config", "talker_config", "code2wav_config")
    missing = [part for part in parts if not stored.get(part)]
    if stored.get("model_type") != OMNI or missing:
        raise ValueError(
            f"--config-format {TALKER_CONFIG_FORMAT} needs the config.json of a Qwen3-Omni that "
            f"speaks, but that of {name} has model_type {short_repr(stored.get('model_type'))}"
            + (f" and no {', '.join(missing)}" if missing else "")
            + ". Use Qwen/Qwen3-Omni-30B-A3B-Instruct, or remove the flag."
        )
    omni = Qwen3OmniMoeConfig.from_dict(stored)
    talker = omni.talker_config
    if not talker.speaker_id:
        raise ValueError(f"The config.json of {name} has no talker_config.speaker_id. Restore it.")
    for stack in (talker.text_config, talker.code_predictor_config):
        if (kind := stack.rope_parameters.get("rope_type", "default")) != "default":
            field = f"In the config.json of {name}, the Talker's rope_type"
            raise invalid(field, kind, "Only 'default' is supported.")
    return omni
