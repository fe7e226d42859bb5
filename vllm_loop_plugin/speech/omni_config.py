"""Checks a Qwen3-Omni `config.json` for speech. It needs no vLLM, so `inspect` runs it too."""

from typing import Any

from vllm_loop_plugin.base.validation import brief
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT

OMNI = "qwen3_omni_moe"


def speaking_config(stored: dict[str, Any], name: str) -> Any:
    """transformers' config. It would fill a missing part with defaults."""
    from transformers import Qwen3OmniMoeConfig

    parts = ("thinker_config", "talker_config", "code2wav_config")
    missing = [part for part in parts if not stored.get(part)]
    if stored.get("model_type") != OMNI or missing:
        raise ValueError(
            f"--config-format {TALKER_CONFIG_FORMAT} needs the config.json of a Qwen3-Omni that "
            f"speaks, but that of {name} has model_type {brief(stored.get('model_type'))}"
            + (f" and no {', '.join(missing)}" if missing else "")
            + ". Use Qwen/Qwen3-Omni-30B-A3B-Instruct, or remove the flag."
        )
    omni = Qwen3OmniMoeConfig.from_dict(stored)
    talker = omni.talker_config
    if not talker.speaker_id:
        raise ValueError(f"The config.json of {name} has no talker_config.speaker_id. Restore it.")
    for stack in (talker.text_config, talker.code_predictor_config):
        if (kind := stack.rope_parameters.get("rope_type", "default")) != "default":
            raise ValueError(
                f"The config.json of {name} gives the Talker the rope_type {brief(kind)}, which is "
                "not supported. Set it to 'default'."
            )
    return omni
