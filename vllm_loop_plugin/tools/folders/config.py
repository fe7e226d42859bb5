"""Builds transformers' config from the content of a config.json."""

import json
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES


def _with_infinity(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if "__float__" in value else value


def build_config(stored: dict[str, Any]) -> Any:
    values = {key: value for key, value in stored.items() if key != "quantization_config"}
    values = json.loads(json.dumps(values), object_hook=_with_infinity)
    # vLLM replaces some of the classes in CONFIG_MAPPING by its own.
    config = getattr(transformers, CONFIG_MAPPING_NAMES[stored["model_type"]]).from_dict(values)
    if config.model_type == "minicpm3":  # transformers wants a factor, which its publisher omits
        config.rope_parameters.setdefault("factor", 1.0)
    return config
