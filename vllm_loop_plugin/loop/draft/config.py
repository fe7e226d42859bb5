"""Describes the loop's own draft to vLLM's scheduler and config."""

from typing import Any

from typing_extensions import override
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from vllm_loop_plugin.loop.draft import METHOD
from vllm_loop_plugin.loop.draft.settings import DraftOptions


class LoopDraftConfig(SpeculatorConfig):
    speculator_class = f"{__package__}.speculator.LoopSpeculator"
    supported_options = frozenset({"speculator_options", "draft_temperature_scale"})
    one_token_draft_decodes = True

    @classmethod
    @override
    def configure(cls, spec: Any) -> None:
        DraftOptions.of(spec.speculator_options, spec.target_model_config)
        super().configure(spec)

    @property
    @override
    def num_lookahead_tokens(self) -> int:
        """The draft writes the caches of the last sampled token, and of each that it proposes."""
        return self.num_speculative_tokens + 1

    @override
    def hash_factors(self) -> list[Any]:
        return [METHOD]  # the compiled model has one more boundary
