"""Registers the "loop" method of speculative decoding."""

from typing import Any

import vllm
from typing_extensions import override

from vllm_loop_plugin.base import compat, patches
from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.loop.draft import METHOD
from vllm_loop_plugin.loop.draft.settings import NAME, DraftOptions

# A greedy draft token is accepted only as often as the target samples it, so drafts are sampled.
_DEFAULTS = {"num_speculative_tokens": 4, "draft_sample_method": "probabilistic"}


class LoopDraft(Feature):
    @override
    def register(self) -> None:
        from vllm.engine.arg_utils import EngineArgs

        patches.wrap(EngineArgs, "create_speculative_config", _with_our_keys)
        if register := compat.speculative_method_registrar():
            register(METHOD, f"{__package__}.config.LoopDraftConfig")

    @override
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        return False  # no model needs it, and vLLM refuses a method that is not registered


def _with_our_keys(
    upstream: Any, arguments: Any, target_model_config: ModelConfig, *args: Any, **kwargs: Any
) -> Any:
    """Moves `draft_passes` to where vLLM takes a method's own options, and adds the defaults."""
    given = {k.replace("-", "_"): v for k, v in (arguments.speculative_config or {}).items()}
    if METHOD in (given.get("method"), getattr(arguments, "spec_method", None)):
        own = {key: given.pop(key) for key in DraftOptions.model_fields if key in given}
        options = DraftOptions.of(own or given.get("speculator_options"), target_model_config)
        if compat.speculative_method_registrar() is None:
            raise ValueError(
                f"vLLM {vllm.__version__} cannot run {NAME}. Install vLLM 0.36, or use "
                '"method": "ngram".'
            )
        defaults = dict(_DEFAULTS)
        if getattr(arguments, "spec_tokens", None) is not None:
            del defaults["num_speculative_tokens"]
        if given.get("use_local_argmax_reduction"):
            del defaults["draft_sample_method"]
        arguments.speculative_config = defaults | given | {"speculator_options": dict(options)}
    return upstream(arguments, target_model_config, *args, **kwargs)
