"""Registers `nunchaku`, which vLLM selects by the checkpoint's `quant_method`."""

import importlib
from typing import Any

from typing_extensions import override

from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.quantization import NUNCHAKU
from vllm_loop_plugin.quantization.exclusions import quant_method


class Nunchaku(Feature):
    @override
    def register(self) -> None:
        importlib.import_module(f"{__package__}.config")

    @override
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        return NUNCHAKU in (model_config.quantization, quant_method(model_config.hf_config))

    @override
    def kernel_checks(self, device: Any) -> list[Any]:
        from vllm_loop_plugin.quantization.svdquant.doctor import checks

        return checks(device)
