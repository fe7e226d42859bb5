"""Checks and completes a looped model's config. It needs no vLLM, so `inspect` runs it too."""

import logging
from typing import Any

from transformers import PreTrainedConfig

from vllm_loop_plugin.base.validation import Fields, brief, is_integer
from vllm_loop_plugin.families.sensenova.config import (
    ROUTER_KEYS,
    RouterSettings,
    check_layer_types,
    embedding_group_size,
)
from vllm_loop_plugin.loop.family import (
    ARCHITECTURES,
    FAMILIES,
    LOOPED,
    SENSENOVA,
    SENSENOVA_BASE,
    SENSENOVA_MODEL_TYPE,
    family_of,
)
from vllm_loop_plugin.loop.overrides import refuse_stray_keys, refuse_stray_overrides
from vllm_loop_plugin.loop.plan import RANGE_KEYS, Plan

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM prints only the loggers below its own


def plan_of(config: PreTrainedConfig) -> Plan:
    return Plan.parse(config.loop_settings, config.get_text_config().num_hidden_layers)


def is_sensenova(config: PreTrainedConfig) -> bool:
    is_named = not set(config.architectures or ()).isdisjoint(SENSENOVA)
    return is_named or config.model_type == SENSENOVA_MODEL_TYPE


def asks_for_a_loop(config: PreTrainedConfig, overrides: dict[str, Any]) -> bool:
    """Raises if the config or the overrides were meant to, and do not."""
    has_plan = getattr(config, "loop_settings", None) is not None
    is_named = not ARCHITECTURES.isdisjoint(config.architectures or ())
    is_looped = is_sensenova(config) or has_plan or is_named
    refuse_stray_overrides(overrides, is_looped)
    refuse_stray_keys(vars(config), has_routers=is_looped)
    return is_looped


def complete_config(config: PreTrainedConfig, stored: dict[str, Any]) -> None:
    """`stored` is `config.json` before any overrides."""
    (_select_sensenova if is_sensenova(config) else _select_looped)(config, stored)


def _select_looped(config: PreTrainedConfig, stored: dict[str, Any]) -> None:
    family = family_of(config.model_type)
    if family is None:
        raise ValueError(
            f"model_type is {config.model_type!r}, a family that cannot be looped. Remove "
            f"loop_settings and {LOOPED}, or use one of: {', '.join(FAMILIES)}."
        )
    _check_architectures(config, (LOOPED, family.looped, family.architecture))
    if getattr(config, "mhc", None) is not None:
        raise ValueError(
            f"mhc is {brief(config.mhc)}, but only {SENSENOVA[0]} has routers. Remove mhc."
        )
    given = getattr(config, "loop_settings", None)
    if given is None:
        raise ValueError(
            f"{LOOPED} needs loop_settings. Add it to --hf-overrides or config.json, like "
            '"loop_settings": {"start": 12, "end": 18, "eval_count": 2}.'
        )
    if isinstance(given, dict) and "slices" not in given:
        config.loop_settings = _complete(given, stored.get("loop_settings"), RANGE_KEYS)
    visits = plan_of(config).visits
    kinds = getattr(config.get_text_config(), "layer_types", None)
    if kinds and all(kinds[layer] == "linear_attention" for layer in visits):
        raise ValueError(
            f"loop_settings is {brief(given)}, which visits only linear-attention layers. "
            "Include at least one full-attention layer."
        )
    config.update(family.config)
    config.architectures = [family.looped, family.architecture]


def drop_stale_counts(config: PreTrainedConfig, stored: dict[str, Any]) -> None:
    given, trained = getattr(config, "loop_settings", None), stored.get("loop_settings")
    if isinstance(given, dict) and isinstance(trained, dict) and given != trained:
        config.loop_settings = {
            k: v for k, v in given.items() if k != "counts" or v != trained.get(k)
        }


def _select_sensenova(config: PreTrainedConfig, stored: dict[str, Any]) -> None:
    if config.model_type not in (SENSENOVA_MODEL_TYPE, "qwen3_5"):
        raise ValueError(
            f"model_type is {config.model_type!r}, which {SENSENOVA[0]} cannot run. "
            f"To loop an ordinary model, set architectures to [{LOOPED!r}]."
        )
    names = [name for name in config.architectures or () if name in SENSENOVA]
    _check_architectures(config, (*SENSENOVA, SENSENOVA_BASE) if names else SENSENOVA)
    check_layer_types(config.text_config)
    config.loop_settings = _sensenova_loop_settings(config, stored.get("loop_settings"))
    if isinstance(getattr(config, "mhc", None), dict):
        config.mhc = _complete(config.mhc, stored.get("mhc"), ROUTER_KEYS)
    RouterSettings.of(config)
    embedding_group_size(config)
    config.image_token_index = config.image_token_id  # what vLLM 0.32's drafter asks for
    for name in ("loop_settings", "mhc"):
        _warn_of_changes(name, getattr(config, name, None), stored.get(name))
    config.architectures = [(names or SENSENOVA)[0], SENSENOVA_BASE]


def _sensenova_loop_settings(config: PreTrainedConfig, stored: object) -> dict[str, Any]:
    fields = Fields("loop_settings", getattr(config, "loop_settings", None))
    trained = stored if isinstance(stored, dict) else {}
    # Training leaves keys of its own in the file. Only an override can be called misspelt.
    fields.allow_only(*RANGE_KEYS, "counts", "probabilities", "use_gate", tolerated=trained)
    if (trained | fields.values).get("use_gate") not in (None, False):
        Fields("loop_settings", trained | fields.values).refuse(
            "use_gate", "No inference code has a gated loop. Use a checkpoint trained without one."
        )
    settings = _complete(fields.values, trained, RANGE_KEYS)
    settings = {key: settings[key] for key in RANGE_KEYS if key in settings}
    Plan.parse(settings, config.text_config.num_hidden_layers)
    passes = settings["eval_count"]
    counts = fields.values.get("counts", [passes])
    if counts != [passes] or not is_integer(counts[0]):
        fields.refuse("counts", f"Set it to [{passes}], as eval_count is {passes}, or remove it.")
    return settings


def _warn_of_changes(name: str, settings: object, trained: object) -> None:
    if isinstance(settings, dict) and isinstance(trained, dict):
        for key, value in settings.items():
            if trained.get(key, value) != value:
                message = "%s.%s is %s, but the model was trained for %s. Expect worse answers."
                logger.warning(message, name, key, value, brief(trained[key]))


def _complete(given: dict[str, Any], stored: object, keys: tuple[str, ...]) -> dict[str, Any]:
    """An override replaces an object whole. Take what it leaves out from `config.json`."""
    kept = stored if isinstance(stored, dict) else {}
    return {key: kept[key] for key in keys if key in kept} | given


def _check_architectures(config: PreTrainedConfig, allowed: tuple[str, ...]) -> None:
    if not set(config.architectures or ()) <= set(allowed):
        raise ValueError(
            f"architectures is {brief(config.architectures)}, which would not run this "
            f"{config.model_type} model with its loop. Set it to [{allowed[0]!r}]."
        )
