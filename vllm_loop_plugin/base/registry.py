"""Adds to vLLM's registries, and remembers what was added. Each function can be repeated."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import ModelConfig

ARCHITECTURES: set[str] = set()
QUANTIZATION_METHODS: set[str] = set()


def names_our_class(hf_config: "PreTrainedConfig") -> bool:
    return not ARCHITECTURES.isdisjoint(hf_config.architectures or ())


def is_ours(model_config: "ModelConfig") -> bool:
    """Whether a resolved model runs on a class or a quantization method of the plugin."""
    has_our_method = model_config.quantization in QUANTIZATION_METHODS
    return model_config.architecture in ARCHITECTURES or has_our_method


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


def register_hf_config(config_class: type["PreTrainedConfig"]) -> None:
    """Registers with vLLM so that remote code cannot replace the class, and with `AutoConfig`
    because tokenizers load the config through it."""
    from transformers import AutoConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    _CONFIG_REGISTRY[config_class.model_type] = config_class


# These three are cached because vLLM warns when a name is registered twice.
@functools.cache
def register_quantization(name: str, config_class: type) -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    register_quantization_config(name)(config_class)
    QUANTIZATION_METHODS.add(name)


@functools.cache
def register_config_parser(name: str, parser: type) -> None:
    from vllm.transformers_utils import config

    config.register_config_parser(name)(parser)


@functools.cache
def register_model_loader(name: str, loader: type) -> None:
    from vllm.model_executor import model_loader

    model_loader.register_model_loader(name)(loader)
