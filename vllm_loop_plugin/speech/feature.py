"""Registers the Talker, which `--config-format qwen3_omni_talker` selects."""

from typing_extensions import override

from vllm_loop_plugin.base import registry
from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.speech import TALKER


class Speech(Feature):
    @override
    def register(self) -> None:
        from vllm_loop_plugin.speech import config  # noqa: F401 (it registers the config format)
        from vllm_loop_plugin.speech.engine.engine_config import TalkerEngineConfig

        registry.register_model(TALKER, f"{__package__}.talker.model:{TALKER}", TalkerEngineConfig)

    @override
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        return TALKER in (model_config.hf_config.architectures or ())
