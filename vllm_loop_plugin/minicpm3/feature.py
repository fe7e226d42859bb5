"""Gives MiniCPM3 the plugin's class by default, and registers its parsers."""

from typing_extensions import override

from vllm_loop_plugin.base import registry
from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.base.tuned_paths import first_reason, warn_of_path_off
from vllm_loop_plugin.minicpm3 import ARCHITECTURE, UPSTREAM
from vllm_loop_plugin.minicpm3.parsers import register_parsers


class LatentMiniCPM3(Feature):
    @override
    def register(self) -> None:
        registry.register_model(ARCHITECTURE, f"{__package__}.model:{ARCHITECTURE}")
        register_parsers()

    @override
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        is_minicpm3 = set(model_config.hf_config.architectures or ()) == {UPSTREAM}
        return is_minicpm3 and self._why_upstream(model_config) is None

    @override
    def select(self, model_config: ModelConfig) -> None:
        model_config.hf_config.architectures = [ARCHITECTURE, UPSTREAM]

    @override
    def verify(self, model_config: ModelConfig) -> None:
        if model_config.architectures == [UPSTREAM] and model_config.runner != "draft":
            unselected = f"vLLM resolved it to {UPSTREAM} without the plugin's choice of class"
            warn_of_path_off("latent cache", self._why_upstream(model_config) or unselected)

    def _why_upstream(self, model_config: ModelConfig) -> str | None:
        """vLLM serves this model too, so in any doubt it keeps vLLM's class."""
        from vllm import envs
        from vllm.platforms import current_platform

        has_backend = current_platform.is_cuda() or current_platform.is_cpu()
        return first_reason(
            (self.fault, f"the plugin could not register it: {self.fault}"),
            (not has_backend, "this platform has no back end for it"),
            (model_config.model_impl not in ("auto", "vllm"), "--model-impl names another model"),
            (model_config.runner == "draft", "the model is a draft"),
            (getattr(model_config.hf_config, "num_experts", 0), "the model has experts"),
            (envs.VLLM_MLA_DISABLE, "VLLM_MLA_DISABLE is set"),
        )
