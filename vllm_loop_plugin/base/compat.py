"""Every difference between vLLM versions, and the way into each of its registries."""

import importlib
from typing import TYPE_CHECKING, Any

import vllm
import vllm.envs
from packaging.version import InvalidVersion, Version
from vllm.logger import init_logger

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

OLDEST_VLLM = (0, 32)
NEWEST_TESTED_VLLM = (0, 36)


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


def too_old_vllm() -> str | None:
    """The error for our models, if there is one."""
    release = _vllm_release()
    if release is None or release >= OLDEST_VLLM:
        return None
    return (
        f"vllm-loop-plugin needs vLLM {OLDEST_VLLM[0]}.{OLDEST_VLLM[1]} or later for this model, "
        f"and this is {vllm.__version__}. Run `pip install -U vllm`."
    )


def warn_if_vllm_is_untested() -> None:
    release = _vllm_release()
    if release is None or release > NEWEST_TESTED_VLLM:
        logger.warning_once(
            "vllm-loop-plugin was tested up to vLLM %d.%d, and this is %s. It checks what it "
            "assumes as the model starts. If the model misbehaves, upgrade the plugin.",
            *NEWEST_TESTED_VLLM,
            vllm.__version__,
        )


def register_hf_config(config_class: type["PreTrainedConfig"]) -> None:
    """vLLM's table keeps `--trust-remote-code` from replacing the class; tokenizers ask ours."""
    from transformers import AutoConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    _CONFIG_REGISTRY[config_class.model_type] = config_class


def register_quantization(name: str, config_class: type) -> None:
    from vllm.model_executor.layers import quantization

    if name not in quantization.QUANTIZATION_METHODS:  # or vLLM logs a replacement
        quantization.register_quantization_config(name)(config_class)


def register_config_parser(name: str, parser: type) -> None:
    """vLLM's own function logs a line in every process, whatever the model."""
    from vllm.transformers_utils.config import _CONFIG_FORMAT_TO_CONFIG_PARSER

    _CONFIG_FORMAT_TO_CONFIG_PARSER[name] = parser


def register_model_loader(name: str, loader: type) -> None:
    from vllm.model_executor import model_loader

    if name not in model_loader._LOAD_FORMAT_TO_MODEL_LOADER:  # or vLLM logs a replacement
        model_loader.register_model_loader(name)(loader)


def why_not_v2_runner(vllm_config: Any) -> str | None:
    """0.32 may fall back to V1, which ignores a model's state. 0.36 has only V2."""
    if getattr(vllm_config, "use_v2_model_runner", True):
        return None
    return "but this run would use V1. Set VLLM_USE_V2_MODEL_RUNNER=1, or upgrade vLLM"


def is_unset(setting: object) -> bool:
    """Whether the user left a field of vLLM's config open. An explicit `NONE` is falsy as well."""
    from vllm.config import utils

    if hasattr(utils, "is_runtime_default"):  # 0.32 marks such a field with None
        return setting is None or utils.is_runtime_default(setting)
    return setting is None


def asks_for_direct_reload(vllm_config: Any) -> str | None:
    """The setting, if any, that needs new weights written straight over the old ones."""
    if getattr(vllm.envs, "VLLM_RELOAD_MODE", None) == "direct":
        return "VLLM_RELOAD_MODE=direct"
    has_mode = hasattr(vllm.envs, "VLLM_RELOAD_MODE")  # 0.32 has no direct reloading
    if has_mode and getattr(vllm_config.weight_transfer_config, "backend", None) == "sharded_rdt":
        return "the sharded_rdt weight transfer"
    return None


def _config_hooks() -> dict[str, Any]:
    # `register_model_config` is newer than 0.32.
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    return MODELS_CONFIG_MAP


def register_config_hook(architecture: str, hook: type) -> None:
    _config_hooks()[architecture] = hook


def stock_config_hook(architecture: str) -> Any:
    return _config_hooks().get(architecture)


def let_lora_wrap(table: Any, dtype: Any) -> None:
    """LoRA takes a dtype and a device from an embedding's `weight`, which a packed one lacks."""
    if not hasattr(table, "weight"):
        table.weight = next(table.parameters()).data.new_empty(0, dtype=dtype)


def native_model_class(architecture: str) -> Any:
    """vLLM's own implementation for this platform, never the Transformers backend."""
    if architecture == "LlamaForCausalLM":
        # 0.36 sends this name to the Transformers backend, but keeps the class.
        return importlib.import_module("vllm.model_executor.models.llama").LlamaForCausalLM
    return vllm.ModelRegistry.models[architecture].load_model_cls()
