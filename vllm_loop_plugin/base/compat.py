"""Every difference between the vLLM versions that the plugin runs on."""

import importlib
from typing import TYPE_CHECKING, Any

import vllm
import vllm.envs
from vllm.logger import init_logger

# For annotations in modules that the commands import too: importing `vllm.config` takes seconds.
if TYPE_CHECKING:
    from vllm.config import ModelConfig as ModelConfig
    from vllm.config import VllmConfig
else:
    ModelConfig = VllmConfig = Any
Mixin: Any = object  # the base of a mixin, so that mypy accepts its calls to `super()`

OLDEST_VLLM = (0, 32)
NEWEST_TESTED_VLLM = (0, 36)


def get_logger(name: str) -> Any:
    """vLLM's log handler prints only the loggers whose names start with "vllm"."""
    return init_logger(f"vllm.{name}")


logger = get_logger(__name__)


def warn_if_vllm_is_untested() -> None:
    tested = range(OLDEST_VLLM[1], NEWEST_TESTED_VLLM[1] + 1)
    if not vllm.__version__.startswith(tuple(f"0.{minor}." for minor in tested)):
        logger.warning_once(
            "vllm-loop-plugin was tested from vLLM %d.%d up to %d.%d, and this is %s. It checks "
            "what it assumes as the model starts. If the model misbehaves, upgrade the plugin, or "
            "install a tested vLLM.",
            *OLDEST_VLLM,
            *NEWEST_TESTED_VLLM,
            vllm.__version__,
        )


def why_not_v2_runner(vllm_config: VllmConfig) -> str | None:
    """0.32 may fall back to the V1 model runner, which ignores `ModelState`. 0.36 has only V2."""
    if getattr(vllm_config, "use_v2_model_runner", True):
        return None
    return "but this run would use V1. Set VLLM_USE_V2_MODEL_RUNNER=1, or upgrade vLLM"


def has_gpu_model_runner_v2(vllm_config: VllmConfig) -> bool:
    """CPUs use that runner too if they have Triton. Without it, 0.36 has a runner of their own."""
    from vllm.platforms import current_platform

    is_standalone = getattr(current_platform, "uses_standalone_cpu_model_runner", None)
    return not why_not_v2_runner(vllm_config) and not (is_standalone and is_standalone())


def speculative_method_registrar() -> Any:
    """vLLM's `register_speculative_method`, or None before 0.35."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        return None
    return register_speculative_method


def is_unset(setting: object) -> bool:
    """Whether the user left a field of vLLM's config unset. An explicit `NONE` counts as set."""
    from vllm.config import utils

    if hasattr(utils, "is_runtime_default"):  # 0.32 marks such a field with None
        return setting is None or utils.is_runtime_default(setting)
    return setting is None


def asks_for_direct_reload(vllm_config: VllmConfig) -> str | None:
    """The setting, if any, that needs new weights written straight over the old ones."""
    if getattr(vllm.envs, "VLLM_RELOAD_MODE", None) == "direct":
        return "VLLM_RELOAD_MODE=direct"
    has_mode = hasattr(vllm.envs, "VLLM_RELOAD_MODE")  # 0.32 has no direct reloading
    if has_mode and getattr(vllm_config.weight_transfer_config, "backend", None) == "sharded_rdt":
        return "the sharded_rdt weight transfer"
    return None


def kv_cache_specs(vllm_config: VllmConfig) -> dict[str, Any]:
    """The spec of each cache that a worker would allocate, by its layer's name."""
    from vllm.v1.worker.gpu import attn_utils

    if hasattr(attn_utils, "get_kv_cache_spec"):  # 0.32
        return attn_utils.get_kv_cache_spec(vllm_config)
    layers = attn_utils.get_kv_cache_layer_configs(vllm_config)
    return {name: layer.spec for name, layer in layers.items()}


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
