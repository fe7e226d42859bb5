"""Every difference between vLLM versions, and the one patch that the plugin makes."""

import functools
import importlib
from collections.abc import Callable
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


def too_old_vllm() -> str | None:
    """The error for our models, if there is one."""
    release = _vllm_release()
    if release is None or release >= OLDEST_VLLM:
        return None
    return (
        f"vllm-loop-plugin needs vLLM {OLDEST_VLLM[0]}.{OLDEST_VLLM[1]} or later for this model, "
        f"and this is {vllm.__version__}. Run `pip install -U vllm`."
    )


def incompatible_vllm(error: Exception) -> str:
    return (
        f"vllm-loop-plugin cannot run this model on vLLM {vllm.__version__} ({error!r}). Upgrade "
        f"the plugin, or install vLLM {NEWEST_TESTED_VLLM[0]}.{NEWEST_TESTED_VLLM[1]}."
    )


def is_vllm_tested() -> bool:
    release = _vllm_release()
    return release is not None and release <= NEWEST_TESTED_VLLM


def can_refresh_deltanet_metadata() -> bool:
    """It takes 0.35's `update_block_table`, and a newer builder may depend on more of a step."""
    return (0, 35) <= (_vllm_release() or ()) <= NEWEST_TESTED_VLLM


def warn_if_vllm_is_untested() -> None:
    if not is_vllm_tested():
        logger.warning_once(
            "vllm-loop-plugin was tested up to vLLM %d.%d, and this is %s. If the model "
            "misbehaves, upgrade the plugin or install a tested vLLM.",
            *NEWEST_TESTED_VLLM,
            vllm.__version__,
        )


def _wrap_model_config(method: str, wrapper: Callable[..., Any]) -> None:
    """Makes the method call `wrapper(stock, self, ...)`, in place of any wrapper of ours."""
    from vllm.config import ModelConfig

    stock = getattr(ModelConfig, method)
    stock = getattr(stock, "unpatched", stock)

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    patched.unpatched = stock  # type: ignore[attr-defined]
    setattr(ModelConfig, method, patched)


def before_model_resolution(step: Callable[["ModelConfig"], None]) -> None:
    """Run `step` once per `ModelConfig`, after `--hf-overrides` and before the class is chosen.

    This is the patch. vLLM's own hooks are found by the resolved architecture, which is too
    late to choose one, or by model type, and see neither `--model-impl` nor the overrides.
    Through them a request to loop an unknown family would be dropped without a word.
    """

    def run_step(stock: Any, config: "ModelConfig", *args: Any, **kwargs: Any) -> Any:
        if not hasattr(config, "model_arch_config"):
            step(config)
        return stock(config, *args, **kwargs)

    _wrap_model_config("get_model_arch_config", run_step)


def after_model_resolution(check: Callable[["ModelConfig"], None]) -> None:
    """The patch for a vLLM that we cannot run on. `check` also sees a config that failed."""

    def run_check(stock: Any, config: "ModelConfig", *args: Any, **kwargs: Any) -> None:
        try:
            stock(config, *args, **kwargs)
        finally:
            if hasattr(config, "hf_config"):
                check(config)

    _wrap_model_config("__post_init__", run_check)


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
    """0.32 may fall back to V1, which ignores a model's state. 0.35 has only V2."""
    if getattr(vllm_config, "use_v2_model_runner", True):
        return None
    return "but this run would use V1. Set VLLM_USE_V2_MODEL_RUNNER=1, or upgrade vLLM"


def reloads_directly() -> bool:
    """Whether the model being built is to take new weights in 0.35's direct mode."""
    try:
        from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
    except ImportError:
        return False
    return direct_reload_enabled()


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
        # 0.35 sends this name to the Transformers backend, but keeps the class.
        return importlib.import_module("vllm.model_executor.models.llama").LlamaForCausalLM
    return vllm.ModelRegistry.models[architecture].load_model_cls()
