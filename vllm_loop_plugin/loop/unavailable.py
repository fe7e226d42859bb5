"""On a vLLM that the plugin cannot run on: stop our models and methods, and no others."""

import contextlib
from typing import TYPE_CHECKING

from transformers import AutoConfig, PretrainedConfig

from vllm_loop_plugin.base import compat, patches
from vllm_loop_plugin.base.tuned_paths import warn_of_path_off
from vllm_loop_plugin.loop.family import (
    ARCHITECTURES,
    MINICPM3_BASE,
    SENSENOVA_MODEL_TYPE,
    TALKER_CONFIG_FORMAT,
    family_of,
)
from vllm_loop_plugin.quantization import LOOP_FP4, NUNCHAKU
from vllm_loop_plugin.quantization.exclusions import quant_method

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def refuse_our_models(message: str) -> None:
    def refuse(model_config: "ModelConfig") -> None:
        config = model_config.hf_config
        is_looped = family_of(config.model_type) and getattr(config, "loop_settings", None)
        is_asked_for = model_config.quantization in (LOOP_FP4, NUNCHAKU)
        has_our_method = is_asked_for or quant_method(config) == NUNCHAKU
        if is_looped or has_our_method or not ARCHITECTURES.isdisjoint(config.architectures or ()):
            raise ValueError(message)
        if MINICPM3_BASE in (config.architectures or ()):
            warn_of_path_off("latent cache", message.rstrip("."))

    def refuse_to_parse(*_: object, **__: object) -> None:
        raise ValueError(message)

    # Lets config.json be read that far, even by a transformers without Qwen3.5.
    unread = type("SenseNovaLoopConfig", (PretrainedConfig,), {"model_type": SENSENOVA_MODEL_TYPE})
    with contextlib.suppress(ValueError):  # it has a class already
        AutoConfig.register(SENSENOVA_MODEL_TYPE, unread)
    with contextlib.suppress(ImportError):  # vLLM then says that it does not know the format
        parser = type("RefusingParser", (), {"parse": refuse_to_parse})
        compat.register_config_parser(TALKER_CONFIG_FORMAT, parser)
    patches.after_model_resolution(refuse, even_if_failed=True)
