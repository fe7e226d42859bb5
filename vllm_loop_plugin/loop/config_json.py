"""Reads `config.json` as it is stored, before `--hf-overrides` has replaced parts of it."""

from collections.abc import Iterable
from typing import Any

from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.loop.export_format import opened
from vllm_loop_plugin.loop.overrides import refuse_stray_settings

# vLLM prefers a Mistral checkpoint's params.json to its config.json, and gives it this model type.
MISTRAL_PARAMS_TYPE = "transformer"


def read_config_json(model_config: ModelConfig) -> dict[str, Any]:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    return opened(get_hf_file_to_dict("config.json", *_source_of(model_config)) or {})


def read_mistral_params(model_config: ModelConfig) -> Any:
    """The config that vLLM builds from params.json, without the overrides."""
    from vllm.transformers_utils.config import get_config

    source, revision = _source_of(model_config)
    return get_config(source, False, revision, config_format="mistral")


def _source_of(model_config: ModelConfig) -> tuple[str, str | None]:
    path = model_config.hf_config_path
    return (path, None) if path else (model_config.model, model_config.revision)


def take_plan_from_config_json(model_config: ModelConfig) -> None:
    """Copies `loop_settings` to a config that vLLM has built from params.json."""
    config = model_config.hf_config
    if config.model_type == MISTRAL_PARAMS_TYPE and not hasattr(config, "loop_settings"):
        stored = read_config_json(model_config)
        refuse_stray_settings(stored)
        if "loop_settings" in stored:
            config.loop_settings = stored["loop_settings"]


def with_stored_keys(given: dict[str, Any], stored: object, keys: Iterable[str]) -> dict[str, Any]:
    """An override replaces a JSON object whole. This restores the `keys` that it left out."""
    kept = stored if isinstance(stored, dict) else {}
    return {key: kept[key] for key in keys if key in kept} | given
