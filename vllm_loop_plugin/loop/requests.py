"""Admits a request's `loop_passes`, and refuses other loop settings, which vLLM would ignore."""

from collections.abc import Iterable
from typing import Any

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.registry import is_ours
from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.base.validation import closest, short_repr
from vllm_loop_plugin.loop.depth import LOOP_PASSES
from vllm_loop_plugin.loop.depth.requests import check_depth, most_passes, refusal, salt_for_depth
from vllm_loop_plugin.loop.family import looped_family
from vllm_loop_plugin.loop.prometheus import count_request

_GENERAL_SETTINGS = ("loop_settings", "eval_count", "slices", "hf_overrides", LOOP_PASSES)


def _refuse(keys: Iterable[object], model_config: Any) -> None:
    for key in map(str, keys):
        family = looped_family(model_config.hf_config)
        settings = {*_GENERAL_SETTINGS, *(family.settings if family else ())}
        if key.lower().startswith("loop") or closest(key.lower(), settings, 0.85):
            raise refusal(
                f"The request sets {short_repr(key)}, but the plan is fixed when the engine "
                "starts. Remove it, and give the loop's settings to --hf-overrides. To run fewer "
                f'passes, send "vllm_xargs": {{"{LOOP_PASSES}": N}} on a route that generates text.'
            )


def _check_extra_args(
    extra_args: Any, model_config: Any, vllm_config: Any = None, why_not: str | None = None
) -> None:
    others = dict(extra_args or {})
    check_depth(others.pop(LOOP_PASSES, None), model_config, vllm_config, why_not)
    _refuse(others, model_config)


def _verify(upstream: Any, params: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    if is_ours(model_config):
        _check_extra_args(params.extra_args, model_config)
    return upstream(params, model_config, *args, **kwargs)


async def _check_route(upstream: Any, serving: Any, request: Any) -> Any:
    """Every route calls this method first, so a stream is refused before it begins."""
    if is_ours(serving.model_config):
        unknown = getattr(request, "model_extra", None) or {}
        _refuse(unknown, serving.model_config)
        engine_config = getattr(getattr(serving, "engine_client", None), "vllm_config", None)
        passes_it_on = hasattr(request, "to_chat_completion_request")  # a batch of chats
        why_not = first_reason(
            (getattr(request, "use_beam_search", False), "beam search drops vllm_xargs"),
            ("vllm_xargs" in unknown and not passes_it_on, "this route has no vllm_xargs"),
        )
        extra_args = getattr(request, "vllm_xargs", None)
        extra_args = extra_args if isinstance(extra_args, dict) else None
        _check_extra_args(extra_args, serving.model_config, engine_config, why_not)
    return await upstream(serving, request)


async def _create_messages(
    upstream: Any, serving: Any, request: Any, raw_request: Any = None
) -> Any:
    """This route's request class drops the fields that it does not know."""
    if is_ours(serving.model_config) and raw_request:
        _refuse(await raw_request.json(), serving.model_config)
    return await upstream(serving, request, raw_request)


async def _create(upstream: Any, serving: Any, request: Any, raw_request: Any = None) -> Any:
    """Checks the raw body, since pydantic turns `"loop_passes": true` into a depth of 1."""
    is_one = (request.vllm_xargs or {}).get(LOOP_PASSES) == 1
    if is_one and raw_request and is_ours(serving.model_config):
        sent = (await raw_request.json()).get("vllm_xargs") or {}
        check_depth(sent.get(LOOP_PASSES), serving.model_config)
    return await upstream(serving, request, raw_request)


def _process_inputs(
    upstream: Any, processor: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kw: Any
) -> Any:
    """Every request passes here on its way to the engine, online or offline."""
    model_config = processor.model_config
    asked = (getattr(params, "extra_args", None) or {}).get(LOOP_PASSES)
    if is_ours(model_config):
        # Each part of a streamed prompt has parameters of its own.
        why_not = "a streamed prompt could change its depth" if kw.get("resumable") else None
        check_depth(asked, model_config, processor.vllm_config, why_not)
    request = upstream(processor, request_id, prompt, params, *args, **kw)
    if most := most_passes(model_config):
        request.cache_salt = salt_for_depth(request.cache_salt, asked or most, most)
        count_request(asked or most)
    return request


def check_loop_settings_in_requests() -> None:
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.entrypoints.pooling.base.serving import PoolingBaseServing
    from vllm.entrypoints.serve.engine.serving import BaseServing
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

    patches.wrap(SamplingParams, "verify", _verify)
    patches.wrap(InputProcessor, "process_inputs", _process_inputs)
    patches.wrap(AnthropicServingMessages, "create_messages", _create_messages)
    patches.wrap(OpenAIServingChat, "create_chat_completion", _create)
    patches.wrap(OpenAIServingCompletion, "create_completion", _create)
    patches.wrap(OpenAIServingResponses, "create_responses", _create)
    for serving_class in (BaseServing, PoolingBaseServing):
        patches.wrap(serving_class, "_check_model", _check_route)
