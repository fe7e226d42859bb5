"""Gives a draft a 4-bit copy of the LM head by default, since the head is much of what it reads.

The target verifies with its own head, so the copy can only change how many drafts are accepted.
"""

from typing import Any

from vllm_loop_plugin.base import compat, patches
from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.families.sensenova import ARCHITECTURES

DRAFT_HEAD = "4-bit draft head"
_SETTING = "draft_lm_head_quantization"
_IS_GIVEN = f"{_SETTING}_is_given"
_WANTS_COPY = "wants_head_copy"  # of a DFlash draft, for which vLLM refuses its own setting


def note_the_users_setting() -> None:
    """An explicit `null` asks for the target's own head, but vLLM's config cannot tell it apart."""
    from vllm.engine.arg_utils import EngineArgs

    def note(upstream: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        speculation = upstream(arguments, *args, **kwargs)
        draft = getattr(speculation, "draft_model_config", None)
        if draft is not None and speculation.target_model_config.architecture in ARCHITECTURES:
            setattr(draft.hf_config, _IS_GIVEN, _SETTING in arguments.speculative_config)
        return speculation

    patches.wrap(EngineArgs, "create_speculative_config", note)


def choose_draft_head(head: Any, vllm_config: VllmConfig) -> None:
    """Call it in the worker, before the draft is built. `head` is the target's."""
    from vllm_loop_plugin.kernels.runtime.support import why_no_gpu_kernels
    from vllm_loop_plugin.quantization.unquantized import is_unquantized

    speculation, model = vllm_config.speculative_config, vllm_config.model_config
    if (
        speculation is None
        or speculation.method not in ("mtp", "dflash")
        or not is_unquantized(head)
    ):
        return
    draft, paths = speculation.draft_model_config, tuned_paths(vllm_config)
    chosen = getattr(speculation, _SETTING, None)
    if chosen or getattr(draft.hf_config, _IS_GIVEN, False):
        if chosen == "nvfp4":
            paths.choose(DRAFT_HEAD)
        return
    direct, backend = (
        compat.asks_for_direct_reload(vllm_config),
        vllm_config.kernel_config.linear_backend,
    )
    why_not = why_no_gpu_kernels(vllm_config) or first_reason(
        (not hasattr(speculation, _SETTING), f"this vLLM has no {_SETTING}"),
        (compat.why_not_v2_runner(vllm_config), "it needs vLLM's V2 model runner"),
        (model.dtype.itemsize != 2 or model.head_dtype != model.dtype, "the head is not 16-bit"),
        (draft.dtype != model.dtype, "the draft has another dtype"),
        (vllm_config.lora_config, "LoRA may wrap the head"),
        (backend not in ("auto", "humming", "marlin"), f"a flag asks for {backend}"),
        (direct, f"{direct} cannot renew a copy"),
    )
    if not paths.choose(DRAFT_HEAD, why_not):
        return
    if speculation.method == "mtp":
        setattr(speculation, _SETTING, "nvfp4")
    else:
        setattr(draft.hf_config, _WANTS_COPY, True)
        patches.reload_layerwise(vllm_config)  # as vLLM does for its own setting


def wants_head_copy(vllm_config: VllmConfig) -> bool:
    return getattr(vllm_config.speculative_config.draft_model_config.hf_config, _WANTS_COPY, False)


def is_nvfp4_copy(head: object) -> bool:
    return type(getattr(head, "quant_method", None)).__name__ == "Nvfp4WeightOnlyOnlineLinearMethod"
