"""Adds models to vLLM's registries, and remembers the names that are the plugin's."""

from typing import Any

from transformers import PreTrainedConfig

from vllm_loop_plugin.base.compat import ModelConfig

ARCHITECTURES: set[str] = set()
QUANTIZATION_METHODS: set[str] = set()  # `FourBitConfig` adds to it


def names_our_class(hf_config: PreTrainedConfig) -> bool:
    return not ARCHITECTURES.isdisjoint(hf_config.architectures or ())


def is_ours(model_config: ModelConfig) -> bool:
    """Whether a resolved model runs on a class or a quantization method of the plugin."""
    has_our_method = model_config.quantization in QUANTIZATION_METHODS
    names = (model_config.architecture, *model_config.architectures)
    return not ARCHITECTURES.isdisjoint(names) or has_our_method


def config_hooks() -> dict[str, Any]:
    """vLLM's `VerifyAndUpdateConfig` classes by architecture. 0.32 has no function to add one."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    return MODELS_CONFIG_MAP


def register_model(architecture: str, path: str, config_hook: type | None = None) -> None:
    """`path` is "module:Class". vLLM imports it only when a model needs it."""
    from vllm import ModelRegistry

    ModelRegistry.register_model(architecture, path)
    if config_hook is not None:
        config_hooks()[architecture] = config_hook
    ARCHITECTURES.add(architecture)


def register_hf_config(config_class: type[PreTrainedConfig]) -> None:
    """Registers with vLLM so that remote code cannot replace the class, and with `AutoConfig`
    because tokenizers load the config through it."""
    from transformers import AutoConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    _CONFIG_REGISTRY[config_class.model_type] = config_class
