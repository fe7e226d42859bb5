"""A request's depth in the front end: its check, and the salt that keeps the prefix cache apart."""

from typing import Any

from vllm_loop_plugin.base.compat import ModelConfig, VllmConfig
from vllm_loop_plugin.base.validation import is_integer, short_repr
from vllm_loop_plugin.loop.depth import LOOP_PASSES
from vllm_loop_plugin.loop.depth.support import NO_SINGLE_RANGE, why_no_depth
from vllm_loop_plugin.loop.family import looped_family, plan_of

_SALT = f"{LOOP_PASSES}="


def refusal(message: str) -> Exception:
    from vllm.exceptions import VLLMValidationError

    return VLLMValidationError(message)


def most_passes(model_config: ModelConfig) -> int | None:
    """None unless the model is looped, with at most one repeated range."""
    is_looped = looped_family(model_config.hf_config) is not None
    loop = plan_of(model_config.hf_config).loop if is_looped else None
    return loop.passes if loop else None


def check_depth(
    passes: Any,
    model_config: ModelConfig,
    vllm_config: VllmConfig | None = None,
    why_not: str | None = None,
) -> None:
    """Raises unless the engine can run `passes`, as a request gave it. None means the default."""
    if passes is None:
        return
    most = most_passes(model_config)
    if most is None:
        why_not = NO_SINGLE_RANGE if looped_family(model_config.hf_config) else "it has no loop"
    elif not (is_integer(passes) and 1 <= passes <= most):
        raise refusal(
            f"{LOOP_PASSES} is {short_repr(passes)}. Set it to an integer from 1 to {most}, the "
            "number of passes that the engine started with."
        )
    if why_not := why_not or (vllm_config and why_no_depth(vllm_config)):
        raise refusal(
            f"The request sets {LOOP_PASSES}, which this engine cannot honour: {why_not}. Remove "
            "it, and give any depth to --hf-overrides."
        )


def salt_for_depth(salt: str | None, passes: int, most: int) -> str | None:
    """A different `cache_salt` for each pair of a depth and a caller's salt.

    At the default depth a salt stays as it is, unless it looks like one of these.
    """
    is_plain = passes == most and not (salt or "").startswith(_SALT)
    return salt if is_plain else f"{_SALT}{passes}:{salt or ''}"
