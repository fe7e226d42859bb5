"""Selects `loop_fp4`: when it is named, and by default for a model on a class of the plugin's."""

import importlib
from typing import Any

from typing_extensions import override

from vllm_loop_plugin.base import registry
from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.quantization import LOOP_FP4
from vllm_loop_plugin.quantization.fp4 import GPT_OSS, UPSTREAM_GPT_OSS
from vllm_loop_plugin.quantization.fp4.activations import refuse_the_setting_without_fp4_layers
from vllm_loop_plugin.quantization.fp4.detection import fp4_dialect, stored_quantization


def _stored_quantization(model_config: ModelConfig) -> dict[str, Any]:
    return stored_quantization(model_config.hf_config, Checkpoint.of(model_config).json)


class LoopFp4(Feature):
    @override
    def register(self) -> None:
        importlib.import_module(f"{__package__}.config")
        refuse_the_setting_without_fp4_layers()
        hook = registry.config_hooks().get(UPSTREAM_GPT_OSS)
        registry.register_model(GPT_OSS, f"{__package__}.gpt_oss:{GPT_OSS}", hook)

    @override
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        config = model_config.hf_config
        if model_config.quantization is None and registry.names_our_class(config):
            return fp4_dialect(_stored_quantization(model_config), config.model_type) is not None
        return str(model_config.quantization).lower() == LOOP_FP4

    @override
    def select(self, model_config: ModelConfig) -> None:
        config, stored = model_config.hf_config, _stored_quantization(model_config)
        dialect = fp4_dialect(stored, config.model_type)
        if dialect is None:
            kind = stored.get("quant_algo") or stored.get("format") or stored.get("quant_method")
            raise ValueError(
                f"--quantization is {LOOP_FP4}, but the checkpoint has no FP4 layer in a format "
                f"that it reads: it is {kind or 'not quantized'}. Remove the flag."
            )
        config.quantization_config, model_config.quantization = dialect.config, LOOP_FP4
        if (config.architectures or ())[:1] == [UPSTREAM_GPT_OSS]:
            config.architectures = [GPT_OSS, *config.architectures]

    @override
    def kernel_checks(self, device: Any) -> list[Any]:
        from vllm_loop_plugin.quantization.fp4.doctor import checks

        return checks(device)
