"""Moves a DFlash draft, which is vLLM's own model, to the plugin's kernels once it is loaded."""

from typing import Any

from vllm.config import VllmConfig

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.tuned_paths import tuned_paths, warn_of_path_off
from vllm_loop_plugin.families.sensenova import ARCHITECTURES
from vllm_loop_plugin.families.sensenova.decode_kernels import (
    use_kernel_for_head_copy,
    use_kernels_for_linears,
)
from vllm_loop_plugin.families.sensenova.draft_head import DRAFT_HEAD, wants_head_copy
from vllm_loop_plugin.loop.fused.choice import guarded

# The paths that it turns on have names of their own, so this one is named only when it is off.
_TUNING = "the tuning of the DFlash draft"


def tune_dflash_after_loading() -> None:
    """Call it in the worker, before the draft is built. vLLM has no hook for this."""

    def load(upstream: Any, speculator: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        draft, config = upstream(speculator, target, *args, **kwargs), speculator.vllm_config
        if config.model_config.architecture in ARCHITECTURES:
            _warn_of(guarded(_tune, draft, target, config))
        return draft

    def patch() -> None:
        from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

        patches.wrap(DFlashSpeculator, "load_draft_model", load)

    _warn_of(guarded(patch))


def _warn_of(fault: str | None) -> None:
    if fault:
        warn_of_path_off(_TUNING, fault)


def _tune(draft: Any, target: Any, vllm_config: VllmConfig) -> None:
    use_kernels_for_linears([draft.model.layers, draft.model.fc], vllm_config)
    head = target.language_model.lm_head
    if wants_head_copy(vllm_config):
        if draft.lm_head is not head:
            tuned_paths(vllm_config).choose(DRAFT_HEAD, "the draft has a head of its own")
            return
        from vllm.model_executor.layers.quantization.online.lm_head import quantized_lm_head_copy

        draft.lm_head = quantized_lm_head_copy(head, "nvfp4")  # vLLM renews it after a reload
        use_kernel_for_head_copy(draft.lm_head, vllm_config)
