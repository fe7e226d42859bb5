"""vLLM takes any key as an override, so a misspelt or misplaced one would do nothing."""

from typing import Any

from transformers import PreTrainedConfig

from vllm_loop_plugin.checkpoint.fields import brief, closest
from vllm_loop_plugin.checkpoint.sensenova import ROUTER_KEYS
from vllm_loop_plugin.loop.plan import PLAN_KEYS
from vllm_loop_plugin.models.families import LOOPED

_OBJECTS = ("loop_settings", "mhc")
# Of a model that is not ours, only what can mean nothing else is refused.
_UNMISTAKABLE = ("eval_count", "slices")
_PARENTS = dict.fromkeys(ROUTER_KEYS, "mhc") | dict.fromkeys(
    (*PLAN_KEYS, "counts", "use_gate"), "loop_settings"
)


def refuse_stray_settings(
    config: PreTrainedConfig, overrides: dict[str, Any], is_ours: bool
) -> None:
    for key in _OBJECTS:
        nested = getattr(getattr(config, "text_config", None), key, None)
        if nested is not None:
            raise ValueError(
                f"text_config.{key} is {brief(nested)}, which nothing reads. "
                "Move it to the top level of the config."
            )
    entries = {key: value for key, value in overrides.items() if key not in _OBJECTS}
    if isinstance(entries.get("text_config"), dict):
        entries |= {f"text_config.{k}": v for k, v in entries.pop("text_config").items()}
    for key, value in entries.items():
        if remedy := _remedy(str(key), value, is_ours):
            raise ValueError(
                f"--hf-overrides sets {brief(key)} to {brief(value)}, which nothing reads. {remedy}"
            )


def _remedy(key: str, value: object, is_ours: bool) -> str | None:
    word = key.rpartition(".")[2].lower()
    if meant := closest(word, _OBJECTS, 0.65) if is_ours else closest(word, _OBJECTS[:1], 0.85):
        return f"Did you mean {meant!r}?"
    if isinstance(value, dict) and any(inner in value for inner in _UNMISTAKABLE):
        return "Did you mean 'loop_settings'?"
    if key != "architectures" and LOOPED in (value if isinstance(value, list) else [str(value)]):
        return "Did you mean 'architectures'?"
    if meant := closest(word, _PARENTS if is_ours else _UNMISTAKABLE, 0.85):
        return f"Put it inside {_PARENTS[meant]!r}, as {meant!r}."
    return None
