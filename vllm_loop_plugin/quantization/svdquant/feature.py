"""Registers `nunchaku`, which vLLM selects by the checkpoint's `quant_method`."""

from typing import TYPE_CHECKING

from typing_extensions import override

from vllm_loop_plugin.base import registry
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.quantization import NUNCHAKU
from vllm_loop_plugin.quantization.exclusions import quant_method

if TYPE_CHECKING:
    from vllm.config import ModelConfig


class Nunchaku(Feature):
    title = NUNCHAKU

    @override
    def register(self) -> None:
        from vllm_loop_plugin.quantization.svdquant.config import NunchakuConfig

        registry.register_quantization(NUNCHAKU, NunchakuConfig)

    @override
    def is_asked_for(self, model_config: "ModelConfig") -> bool:
        return NUNCHAKU in (model_config.quantization, quant_method(model_config.hf_config))
