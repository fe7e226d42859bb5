"""Every difference between vLLM versions, and the one patch that the plugin makes."""

import functools
import importlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import vllm
from packaging.version import InvalidVersion, Version
from vllm.logger import init_logger

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import ModelConfig

OLDEST_VLLM = (0, 32)
NEWEST_TESTED_VLLM = (0, 35)


def get_logger(name: str) -> Any:
    """vLLM prints only the loggers below its own."""
    return init_logger(f"vllm.{name}")


logger = get_logger(__name__)


def _vllm_release() -> tuple[int, ...] | None:
    """(major, minor), or None for a source build without tags, which says 0.1.devN or "dev"."""
    try:
        version = Version(vllm.__version__)
    except InvalidVersion:
        return None
    return None if version.is_devrelease and version < Version("0.2") else version.release[:2]


def vllm_is_too_old() -> bool:
    release = _vllm_release()
    return release is not None and release < OLDEST_VLLM


def warn_if_vllm_is_untested() -> None:
    release = _vllm_release()
    if release is None or release > NEWEST_TESTED_VLLM:
        logger.warning_once(
            "vllm-loop-plugin was tested up to vLLM %d.%d, and this is %s. If the model "
            "misbehaves, upgrade the plugin or install a tested vLLM.",
            *NEWEST_TESTED_VLLM,
            vllm.__version__,
        )


def refuse_on_old_vllm(architectures: Collection[str]) -> None:
    """Stop our models with an explanation, and leave all others alone."""
    from transformers import AutoConfig, PretrainedConfig

    from vllm_loop_plugin.models.families import FAMILIES, SENSENOVA_MODEL_TYPE

    def refuse(model_config: "ModelConfig") -> None:
        config = model_config.hf_config
        looped = config.model_type in FAMILIES and getattr(config, "loop_settings", None)
        if looped or any(name in architectures for name in config.architectures or ()):
            raise ValueError(
                f"vllm-loop-plugin needs vLLM {OLDEST_VLLM[0]}.{OLDEST_VLLM[1]} or later for "
                f"this model, and this is {vllm.__version__}. Run `pip install -U vllm`."
            )

    # Lets config.json be read that far, even by a transformers without Qwen3.5.
    unread = type("SenseNovaLoopConfig", (PretrainedConfig,), {"model_type": SENSENOVA_MODEL_TYPE})
    AutoConfig.register(SENSENOVA_MODEL_TYPE, unread, exist_ok=True)
    before_model_resolution(refuse)


def before_model_resolution(step: Callable[["ModelConfig"], None]) -> None:
    """Run `step` once per `ModelConfig`, after `--hf-overrides` and before the class is chosen.

    This is the patch. vLLM's own hooks are found by the resolved architecture, which is too
    late to choose one, or by model type, and see neither `--model-impl` nor the overrides.
    Through them a request to loop an unknown family would be dropped without a word.
    """
    from vllm.config import ModelConfig

    stock = getattr(ModelConfig, "get_model_arch_config", None)
    if stock is None:
        logger.warning_once(
            "vllm-loop-plugin cannot loop models on vLLM %s. Install vLLM %d.%d.",
            vllm.__version__,
            *NEWEST_TESTED_VLLM,
        )
        return
    stock = getattr(stock, "unpatched", stock)

    @functools.wraps(stock)
    def get_model_arch_config(self: "ModelConfig") -> Any:
        if not hasattr(self, "model_arch_config"):
            step(self)
        return stock(self)

    get_model_arch_config.unpatched = stock  # type: ignore[attr-defined]
    ModelConfig.get_model_arch_config = get_model_arch_config


def register_hf_config(config_class: type["PreTrainedConfig"]) -> None:
    """vLLM's table keeps `--trust-remote-code` from replacing the class; tokenizers ask ours."""
    from transformers import AutoConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    _CONFIG_REGISTRY[config_class.model_type] = config_class


def _config_hooks() -> dict[str, Any]:
    # `register_model_config` is newer than 0.32.
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    return MODELS_CONFIG_MAP


def register_config_hook(architecture: str, hook: type) -> None:
    _config_hooks()[architecture] = hook


def stock_config_hook(architecture: str) -> Any:
    return _config_hooks().get(architecture)


def native_model_class(architecture: str) -> Any:
    """vLLM's own implementation for this platform, never the Transformers backend."""
    if architecture == "LlamaForCausalLM":
        # 0.35 sends this name to the Transformers backend, but keeps the class.
        return importlib.import_module("vllm.model_executor.models.llama").LlamaForCausalLM
    return vllm.ModelRegistry.models[architecture].load_model_cls()
