"""Refuses loop settings in a request. vLLM would take any field, and ignore it."""

from collections.abc import Iterable
from typing import Any

from vllm_loop_plugin import patches
from vllm_loop_plugin.checkpoint.fields import brief, closest
from vllm_loop_plugin.models.ours import is_ours

_SETTINGS = ("loop_settings", "eval_count", "slices", "mhc", "hf_overrides")


def _find_fault(keys: Iterable[object]) -> str | None:
    for key in map(str, keys):
        if key.lower().startswith("loop") or closest(key.lower(), _SETTINGS, 0.85):
            return (
                f"The request sets {brief(key)}, but the plan is fixed when the engine starts. "
                "Remove it, and give loop_settings to --hf-overrides."
            )
    return None


def refuse_loop_settings_in_requests() -> None:
    from vllm.entrypoints.serve.engine.serving import BaseServing
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams

    def verify(stock: Any, params: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        fault = _find_fault(params.extra_args or {})
        if fault and is_ours(model_config):
            raise VLLMValidationError(fault)
        return stock(params, model_config, *args, **kwargs)

    async def check_model(stock: Any, serving: Any, request: Any) -> Any:
        """Every route asks this first, so a stream is refused before it begins."""
        fields = (getattr(request, name, None) or {} for name in ("model_extra", "vllm_xargs"))
        fault = _find_fault(key for each in fields for key in each)
        if fault and is_ours(serving.model_config):
            return serving.create_error_response(fault)
        return await stock(serving, request)

    patches.wrap(SamplingParams, "verify", verify)
    patches.wrap(BaseServing, "_check_model", check_model)
