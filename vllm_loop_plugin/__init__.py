"""Looped models and 4-bit weights for vLLM.

vLLM calls `register` by itself. The plugin's interface is the flags and commands in the
README; the modules of this package are private.
"""

from typing import Any

__version__ = "0.1.0"
__all__ = ["register", "speak"]

_CLASSES = "vllm_loop_plugin.loop.classes"


def __getattr__(name: str) -> Any:
    if name == "speak":  # imports vLLM
        from vllm_loop_plugin.speech.api.offline import speak

        return speak
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    """Give vLLM what the plugin has. Runs in every process: repeatable, and leaves CUDA alone."""
    from vllm_loop_plugin.base import compat
    from vllm_loop_plugin.base.contracts import BrokenContractError

    problem = compat.too_old_vllm()
    if problem is None:
        try:
            _register()
        except Exception as error:  # vLLM would stop every model for it
            problem = str(BrokenContractError(repr(error)))
    if problem is not None:
        from vllm_loop_plugin.loop.unavailable import refuse_our_models

        refuse_our_models(problem)


def _register() -> None:
    from vllm import ModelRegistry

    from vllm_loop_plugin.base import compat, patches
    from vllm_loop_plugin.families.sensenova.config import SenseNovaLoopConfig
    from vllm_loop_plugin.features import check_selection, select_model
    from vllm_loop_plugin.loop.engine_config import LoopedEngineConfig
    from vllm_loop_plugin.loop.family import (
        FAMILIES,
        GPT_OSS,
        GPT_OSS_BASE,
        LOOPED,
        MINICPM3,
        MTP,
        SENSENOVA,
        TALKER_CONFIG_FORMAT,
    )
    from vllm_loop_plugin.loop.metrics import count_visits_in_metrics
    from vllm_loop_plugin.minicpm3.parsers import register_parsers
    from vllm_loop_plugin.quantization.registry import METHODS
    from vllm_loop_plugin.speech.config import TALKER, TalkerConfigParser
    from vllm_loop_plugin.speech.engine.engine_config import TalkerEngineConfig

    models = {
        LOOPED: f"{_CLASSES}:{LOOPED}",
        **{family.looped: f"{_CLASSES}:{family.looped}" for family in FAMILIES.values()},
        **dict.fromkeys(SENSENOVA, f"{__name__}.families.sensenova.model:{SENSENOVA[0]}"),
    }
    for architecture, model_class in models.items():
        ModelRegistry.register_model(architecture, model_class)
        compat.register_config_hook(architecture, LoopedEngineConfig)
    ModelRegistry.register_model(MTP, f"{__name__}.families.sensenova.mtp:{MTP}")
    ModelRegistry.register_model(MINICPM3, f"{__name__}.minicpm3.model:{MINICPM3}")
    ModelRegistry.register_model(GPT_OSS, f"{__name__}.quantization.fp4.gpt_oss:{GPT_OSS}")
    compat.register_config_hook(GPT_OSS, compat.stock_config_hook(GPT_OSS_BASE))
    ModelRegistry.register_model(TALKER, f"{__name__}.speech.talker.model:{TALKER}")
    compat.register_config_hook(TALKER, TalkerEngineConfig)
    compat.register_config_parser(TALKER_CONFIG_FORMAT, TalkerConfigParser)
    compat.register_hf_config(SenseNovaLoopConfig)
    for name, config_class in METHODS.items():
        compat.register_quantization(name, config_class)
    register_parsers()
    count_visits_in_metrics()
    patches.before_model_resolution(select_model)
    patches.after_model_resolution(check_selection, even_if_failed=False)
