"""Looped models for vLLM.

vLLM calls `register` by itself. The plugin's interface is the flags and commands in the
README; the modules of this package are private.
"""

__version__ = "0.1.0"
__all__ = ["register"]

_MODELS = "vllm_loop_plugin.models"


def register() -> None:
    """Give vLLM the plugin's models. Runs in every process: repeatable, and leaves CUDA alone."""
    from vllm import ModelRegistry

    from vllm_loop_plugin import compat
    from vllm_loop_plugin.models.families import FAMILIES, LOOPED, SENSENOVA

    models = {
        LOOPED: f"{_MODELS}.looped:{LOOPED}",
        **{family.looped: f"{_MODELS}.looped:{family.looped}" for family in FAMILIES.values()},
        **dict.fromkeys(SENSENOVA, f"{_MODELS}.sensenova.model:{SENSENOVA[0]}"),
    }
    if compat.vllm_is_too_old():
        compat.refuse_on_old_vllm(models)
        return

    from vllm_loop_plugin.checkpoint.sensenova import SenseNovaLoopConfig
    from vllm_loop_plugin.models.engine_config import LoopedEngineConfig
    from vllm_loop_plugin.models.selection import select_model

    compat.register_hf_config(SenseNovaLoopConfig)
    compat.before_model_resolution(select_model)
    for architecture, model_class in models.items():
        ModelRegistry.register_model(architecture, model_class)
        compat.register_config_hook(architecture, LoopedEngineConfig)
