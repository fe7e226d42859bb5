"""vLLM takes any key in a config or an override, so a misspelt or misplaced one does nothing."""

from typing import Any

from transformers import PreTrainedConfig

from vllm_loop_plugin.base.validation import brief, closest
from vllm_loop_plugin.families.sensenova.config import ROUTER_KEYS
from vllm_loop_plugin.loop.family import LOOPED
from vllm_loop_plugin.loop.plan import PLAN_KEYS

_OBJECTS = ("loop_settings", "mhc")
_PARENTS = dict.fromkeys(ROUTER_KEYS, "mhc") | dict.fromkeys(
    (*PLAN_KEYS, "counts", "use_gate"), "loop_settings"
)


def refuse_stray_keys(config: dict[str, Any], has_routers: bool = False, path: str = "") -> None:
    """Any model's config passes here, so only what can mean nothing but a plan is refused."""
    objects = _OBJECTS if has_routers else _OBJECTS[:1]  # other families have an `mhc` too
    for key, value in config.items():
        name, value = f"{path}{key}", vars(value) if isinstance(value, PreTrainedConfig) else value
        if name in objects or value is None:
            continue
        if key in objects and isinstance(value, dict):
            remedy: str | None = "Move it to the top level of the config."
        else:
            is_near_the_top = path in ("", "text_config.")
            remedy = _remedy(str(key), value, is_ours=False) if is_near_the_top else None
        if remedy:
            raise ValueError(f"{name} is {brief(value)}, which nothing reads. {remedy}")
        if isinstance(value, dict):
            refuse_stray_keys(value, has_routers, f"{name}.")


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


def _is_slices(value: object) -> bool:
    """A merged model's config may record mergekit's `slices`, which are objects."""
    return isinstance(value, list) and any(isinstance(item, list) for item in value)


def _is_plan(word: str, value: object) -> bool:
    if not isinstance(value, dict):
        return False
    has_range = "start" in value or "end" in value
    is_named = word.startswith("loop")
    if "eval_count" in value:
        return has_range or is_named or len(value) == 1
    return (has_range and is_named) or _is_slices(value.get("slices"))


def _remedy(key: str, value: object, is_ours: bool) -> str | None:
    word = key.rpartition(".")[2].lower()
    meant = closest(word, _OBJECTS, 0.65) if is_ours else closest(word, _OBJECTS[:1], 0.85)
    has_plan_keys = isinstance(value, dict) and not value.keys().isdisjoint(PLAN_KEYS)
    if meant and (is_ours or "loop" in word or has_plan_keys):  # not `log_settings`
        return f"Did you mean {meant!r}?"
    if _is_plan(word, value):
        return "Did you mean 'loop_settings'?"
    if key != "architectures" and LOOPED in (value if isinstance(value, list) else [str(value)]):
        return "Did you mean 'architectures'?"
    if is_ours:
        meant = closest(word, _PARENTS, 0.85)
    else:
        meant = word if word == "eval_count" or (word == "slices" and _is_slices(value)) else None
    return meant and f"Put it inside {_PARENTS[meant]!r}, as {meant!r}."
