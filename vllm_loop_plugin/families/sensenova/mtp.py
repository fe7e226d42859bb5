"""SenseNova-Loop's MTP head: Qwen3.5's, read from wherever the checkpoint keeps it."""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.utils import PPMissingLayer, WeightsMapper

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import require_overrides
from vllm_loop_plugin.base.patches import substituting
from vllm_loop_plugin.checkpoint.audit import TensorAudit
from vllm_loop_plugin.checkpoint.headers import Weights
from vllm_loop_plugin.families.sensenova import ARCHITECTURES, UPSTREAM_MTP
from vllm_loop_plugin.families.sensenova.decode_kernels import (
    use_decode_kernels,
    use_kernel_for_head_copy,
)
from vllm_loop_plugin.families.sensenova.draft_head import is_nvfp4_copy

Qwen3_5MTP: Any = compat.native_model_class(UPSTREAM_MTP)

# The AWQ checkpoint's copy of the target's final norm, which the target has applied already.
_UNUSED = ("model.main_norm.",)


class SenseNovaLoopMTP(Qwen3_5MTP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        require_overrides(type(self))
        if vllm_config.model_config.architecture not in ARCHITECTURES:
            raise ValueError(
                "The draft is a SenseNova-Loop checkpoint, whose MTP head fits no other model. "
                "Name another one in --speculative-config."
            )
        # Allocate no embedding or LM head: vLLM shares the target model's, which may be quantized.
        shared = dict.fromkeys(("embed_tokens", "lm_head"), lambda _: PPMissingLayer())
        with substituting(shared):
            super().__init__(vllm_config=vllm_config, prefix=prefix)

        draft = vllm_config.speculative_config.draft_model_config
        files = draft.hf_config.mtp_files
        self.allow_patterns_overrides = files[:1]  # vLLM stops at the first that exists
        self.secondary_weights = [
            DefaultModelLoader.Source(draft.model, draft.revision, allow_patterns_overrides=[file])
            for file in files[1:]
        ]
        renamer = WeightsMapper(orig_to_new_prefix={"mtp.": "model."})
        self._audit = TensorAudit(self, vllm_config, renamer, "model.", _UNUSED)
        self._is_loaded = False

    def __setattr__(self, name: str, value: Any) -> None:
        """vLLM assigns the head after loading, and has no hook for that."""
        super().__setattr__(name, value)
        if name == "lm_head" and is_nvfp4_copy(value):
            use_kernel_for_head_copy(value, self.vllm_config)

    def process_weights_after_loading(self) -> None:
        if not self._is_loaded:  # a reload keeps the layers' classes
            use_decode_kernels(self.model.layers, [self.model.fc], self.vllm_config)
        self._is_loaded = True

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        own = ((name, tensor) for name, tensor in weights if name.startswith("mtp."))
        return self._audit.load(super().load_weights, own)
