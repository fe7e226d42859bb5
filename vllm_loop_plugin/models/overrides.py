"""vLLM takes any key in a config or an override, so a misspelt or misplaced one does nothing."""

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


def refuse_stray_keys(config: dict[str, Any], path: str = "") -> None:
    """A config has many keys of its trainer's, so only what can mean nothing else is refused."""
    for key, value in config.items():
        name, value = f"{path}{key}", vars(value) if isinstance(value, PreTrainedConfig) else value
        if name in _OBJECTS or value is None:
            continue
        if key in _OBJECTS:
            remedy: str | None = "Move it to the top level of the config."
        else:
            remedy = _remedy(str(key), value, is_ours=False)
        if remedy:
            raise ValueError(f"{name} is {brief(value)}, which nothing reads. {remedy}")
        if isinstance(value, dict):
            refuse_stray_keys(value, f"{name}.")


def refuse_stray_overrides(overrides: dict[str, Any], is_ours: bool) -> None:
    entries = {key: value for key, value in overrides.items() if key not in _OBJECTS}
    if isinstance(entries.get("text_config"), dict):
        nested = entries.pop("text_config").items()
        entries |= {f"text_config.{key}": value for key, value in nested if key not in _OBJECTS}
    for key, value in entries.items():
        if remedy := _remedy(str(key), value, is_ours):
            raise ValueError(
                f"--hf-overrides sets {brief(key)} to {brief(value)}, which nothing reads. {remedy}"
            )


def _is_setting(key: str, value: object) -> bool:
    """A merged model's config may record mergekit's `slices`, which are objects."""
    if key == "slices":
        return isinstance(value, list) and any(isinstance(item, list) for item in value)
    return value is not None


def _remedy(key: str, value: object, is_ours: bool) -> str | None:
    word = key.rpartition(".")[2].lower()
    if meant := closest(word, _OBJECTS, 0.65) if is_ours else closest(word, _OBJECTS[:1], 0.85):
        return f"Did you mean {meant!r}?"
    if isinstance(value, dict) and any(_is_setting(k, value.get(k)) for k in _UNMISTAKABLE):
        return "Did you mean 'loop_settings'?"
    if key != "architectures" and LOOPED in (value if isinstance(value, list) else [str(value)]):
        return "Did you mean 'architectures'?"
    meant = closest(word, _PARENTS if is_ours else _UNMISTAKABLE, 0.85)
    if meant and (is_ours or _is_setting(meant, value)):
        return f"Put it inside {_PARENTS[meant]!r}, as {meant!r}."
    return None
