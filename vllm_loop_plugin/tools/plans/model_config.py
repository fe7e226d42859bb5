"""What a plan needs to know from the content of a model's config.json."""

import contextlib
from types import SimpleNamespace
from typing import Any

from vllm_loop_plugin.base.validation import is_integer
from vllm_loop_plugin.families.ordinary import OrdinaryDecoders
from vllm_loop_plugin.features import family_of
from vllm_loop_plugin.loop.family import Family
from vllm_loop_plugin.tools.folders.config import build_config

_DECODER_KEYS = ("text_config", "llm_config", "language_config")
_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def family_with_own_loop(config: dict[str, Any]) -> Family | None:
    """The family that would claim this config if it had a plan. None for an ordinary decoder."""
    absent = dict.fromkeys(("model_type", "architectures"))
    family = family_of(SimpleNamespace(**absent | config | {"loop_settings": {}}))
    return None if isinstance(family, OrdinaryDecoders) else family


def refuse_own_loop(config: dict[str, Any], loop_settings: object) -> None:
    if family := family_with_own_loop(config):
        family.refuse_a_second_loop(SimpleNamespace(loop_settings=loop_settings))
        raise ValueError(
            f"{family.title} has a loop of its own. Set loop_settings.eval_count instead."
        )


def decoder_of(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of a multimodal config, and all of any other."""
    return next((config[key] for key in _DECODER_KEYS if isinstance(config.get(key), dict)), config)


def count_layers(config: dict[str, Any]) -> int:
    count = next(filter(is_integer, map(decoder_of(config).get, _COUNT_KEYS)), None)
    if count is None:  # a config may leave it to the class's default, or to a list of layers
        with contextlib.suppress(Exception):  # transformers has no one class for a wrong config
            count = build_config(config).get_text_config().num_hidden_layers
    if not count:
        raise ValueError("the model's config.json gives no num_hidden_layers. Name a decoder.")
    return count
