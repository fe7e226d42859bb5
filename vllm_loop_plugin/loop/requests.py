"""Refuses loop settings in a request. vLLM would take any field, and ignore it."""

from collections.abc import Iterable
from typing import Any

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.registry import is_ours
from vllm_loop_plugin.base.validation import closest, short_repr
from vllm_loop_plugin.loop.family import looped_family

_GENERAL_SETTINGS = ("loop_settings", "eval_count", "slices", "hf_overrides")


def _refuse(keys: Iterable[object], model_config: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    for key in map(str, keys):
        family = looped_family(model_config.hf_config)
        settings = {*_GENERAL_SETTINGS, *(family.settings if family else ())}
        is_setting = key.lower().startswith("loop") or closest(key.lower(), settings, 0.85)
        if is_setting and is_ours(model_config):
            raise VLLMValidationError(
                f"The request sets {short_repr(key)}, but the plan is fixed when the engine "
                "starts. Remove it, and give the loop's settings to --hf-overrides."
            )


def refuse_loop_settings_in_requests() -> None:
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.pooling.base.serving import PoolingBaseServing
    from vllm.entrypoints.serve.engine.serving import BaseServing
    from vllm.sampling_params import SamplingParams

    def verify(upstream: Any, params: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse(params.extra_args or (), model_config)
        return upstream(params, model_config, *args, **kwargs)

    async def check_model(upstream: Any, serving: Any, request: Any) -> Any:
        """Every route calls this method first, so a stream is refused before it begins."""
        fields = (getattr(request, name, None) or {} for name in ("model_extra", "vllm_xargs"))
        _refuse((key for each in fields for key in each), serving.model_config)
        return await upstream(serving, request)

    async def create_messages(
        upstream: Any, serving: Any, request: Any, raw_request: Any = None
    ) -> Any:
        """This route's request class drops the fields that it does not know."""
        _refuse(await raw_request.json() if raw_request else (), serving.model_config)
        return await upstream(serving, request, raw_request)

    patches.wrap(SamplingParams, "verify", verify)
    patches.wrap(AnthropicServingMessages, "create_messages", create_messages)
    for serving_class in (BaseServing, PoolingBaseServing):
        patches.wrap(serving_class, "_check_model", check_model)
