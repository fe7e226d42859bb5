"""gpt-oss and DeepSeek-V4, whose configs say no more than that their experts are MXFP4."""

from collections.abc import Sequence
from typing import Any

from vllm_loop_plugin.quantization.fp4.formats import PLAIN_MXFP4, Fp4Format, unsupported

GPT_OSS_METHODS = ("mxfp4", "gpt_oss_mxfp4")
DEEPSEEK_V4_METHOD = "deepseek_v4_fp8"


class ExpertsOnly:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @property
    def has_fp4(self) -> bool:
        return self.config.get("expert_dtype", "fp4") == "fp4"

    def refuse_unsupported(self) -> None:
        if algorithm := self.config.get("moe_quant_algo"):
            raise unsupported(f"moe_quant_algo {algorithm}")

    def is_excluded(self, names: Sequence[str]) -> bool:
        return False

    def scheme(self, names: Sequence[str]) -> Fp4Format:
        return PLAIN_MXFP4

    def upstream_config(self, prefix: str, scheme: Any) -> Any:
        """vLLM's own config for all other layers."""
        from vllm.model_executor.layers.quantization import get_quantization_config

        is_gpt_oss = self.config["quant_method"] in GPT_OSS_METHODS
        method = GPT_OSS_METHODS[-1] if is_gpt_oss else DEEPSEEK_V4_METHOD
        return get_quantization_config(method).from_config(self.config)
