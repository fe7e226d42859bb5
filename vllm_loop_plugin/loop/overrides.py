"""Refuses misspelt and misplaced loop settings, which vLLM would accept and then ignore."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from vllm_loop_plugin.base.validation import closest, short_repr
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.loop.plan import PLAN_KEYS

if TYPE_CHECKING:
    from vllm_loop_plugin.loop.family import Family

_PLAN = "loop_settings"


def refuse_stray_settings(
    config: Any, overrides: object = None, family: "Family | None" = None
) -> None:
    """Every model's config passes here, so only what can mean nothing but a plan is refused.

    The `overrides` of a model that has a `family` are held to that family's keys more strictly.
    """
    settings = family.settings if family else {}
    names = {_PLAN, *settings}
    entries = overrides.copy() if isinstance(overrides, dict) else {}
    nested = entries.pop("text_config") if isinstance(entries.get("text_config"), dict) else {}
    for prefix, values in (("", entries), ("text_config.", nested)):
        for key, value in values.items():
            name = f"{prefix}{key}"
            if key not in names and (remedy := _remedy(name, value, settings)):
                setting = f"--hf-overrides sets {short_repr(name)} to {short_repr(value)}"
                raise ValueError(f"{setting}, which nothing reads. {remedy}")
    _refuse_stray_keys(config if isinstance(config, dict) else vars(config), names, path="")


def _refuse_stray_keys(config: dict[str, Any], names: set[str], path: str) -> None:
    for key, value in config.items():
        name, value = f"{path}{key}", vars(value) if isinstance(value, PreTrainedConfig) else value
        if name in names or value is None:
            continue
        if key in names and isinstance(value, dict):
            remedy: str | None = "Move it to the top level of the config."
        else:
            remedy = _remedy(str(key), value, {}) if path in ("", "text_config.") else None
        if remedy:
            raise ValueError(f"{name} is {short_repr(value)}, which nothing reads. {remedy}")
        if isinstance(value, dict):
            _refuse_stray_keys(value, names, f"{name}.")


def _is_slices(value: object) -> bool:
    """A merged model's config may record mergekit's `slices`, which are objects and no plan."""
    return isinstance(value, list) and any(isinstance(item, list) for item in value)


def _is_plan(word: str, value: object) -> bool:
    if not isinstance(value, dict):
        return False
    has_range = "start" in value or "end" in value
    is_named = word.startswith("loop")
    if "eval_count" in value:
        return has_range or is_named or len(value) == 1
    return (has_range and is_named) or _is_slices(value.get("slices"))


def _remedy(key: str, value: object, settings: Mapping[str, tuple[str, ...]]) -> str | None:
    """`settings` are those of the model's family, and empty for a model that is not looped."""
    word = key.rpartition(".")[2].lower()
    meant = closest(word, settings, 0.65) if settings else closest(word, [_PLAN], 0.85)
    has_plan_keys = isinstance(value, dict) and not value.keys().isdisjoint(PLAN_KEYS)
    if meant and (settings or "loop" in word or has_plan_keys):  # `log_settings` is no misspelling
        return f"Did you mean {meant!r}?"
    if _is_plan(word, value):
        return f"Did you mean {_PLAN!r}?"
    if key != "architectures" and LOOPED in (value if isinstance(value, list) else [str(value)]):
        return "Did you mean 'architectures'?"
    parents = {inner: name for name, keys in settings.items() for inner in keys}
    is_plan_key = word == "eval_count" or (word == "slices" and _is_slices(value))
    meant = closest(word, parents, 0.85) or (word if is_plan_key else None)
    return meant and f"Put it inside {parents.get(meant, _PLAN)!r}, as {meant!r}."
