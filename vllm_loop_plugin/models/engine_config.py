"""Checks the engine's settings for a looped model, before any worker starts."""

import functools
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.model_executor.models.config import VerifyAndUpdateConfig

import vllm_loop_plugin
from vllm_loop_plugin import compat
from vllm_loop_plugin.models.selection import NO_DRAFTS, plan_of
from vllm_loop_plugin.settings import Settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = compat.get_logger(__name__)


class LoopedEngineConfig(VerifyAndUpdateConfig):
    """vLLM finds a hook by the first architecture, so this one also runs the stock model's."""

    @staticmethod
    def verify_and_update_model_config(model_config: "ModelConfig") -> None:
        if stock := compat.stock_config_hook(model_config.architectures[-1]):
            stock.verify_and_update_model_config(model_config)

    @staticmethod
    def verify_and_update_config(vllm_config: "VllmConfig") -> None:
        model_config = vllm_config.model_config
        if stock := compat.stock_config_hook(model_config.architectures[-1]):
            stock.verify_and_update_config(vllm_config)
        Settings.parse(vllm_config.additional_config)
        _refuse_unsupported(vllm_config)
        add_plugin_to_compile_key(vllm_config)
        logger.info("Loop plan: %s", plan_of(model_config.hf_config))


def _refuse_unsupported(vllm_config: "VllmConfig") -> None:
    if vllm_config.speculative_config is not None:
        raise ValueError(NO_DRAFTS)
    stages = vllm_config.parallel_config.pipeline_parallel_size
    load_format = vllm_config.load_config.load_format
    transfer = vllm_config.kv_transfer_config
    # (is it asked for, the flag, why not, what to do)
    for asked, flag, reason, remedy in [
        (
            stages > 1,
            f"--pipeline-parallel-size {stages}",
            "a pass cannot go back to an earlier stage",
            "Use --tensor-parallel-size.",
        ),
        (
            vllm_config.offload_config.prefetch.offload_group_size > 0,
            "--offload-group-size",
            "it expects each layer to run once",
            "Use --cpu-offload-gb.",
        ),
        (
            "sharded" in load_format,
            f"--load-format {load_format}",
            "its files do not record shared layers",
            "Load the original checkpoint.",
        ),
        (
            transfer is not None or vllm_config.cache_config.kv_offloading_size is not None,
            "A KV connector (--kv-transfer-config, --kv-offloading-size)",
            "connectors count stored layers, not visits",
            "Remove the flag.",
        ),
        (
            vllm_config.aux_output_config.enable_return_routed_experts,
            "--enable-return-routed-experts",
            "a later visit would overwrite an earlier one's experts",
            "Remove the flag.",
        ),
        (
            vllm_config.cache_config.use_replayssm,
            "--use-replayssm",
            "it expects layers to run in their stored order",
            "Remove the flag.",
        ),
    ]:
        if asked:
            raise ValueError(f"{flag} does not work with a looped model: {reason}. {remedy}")


def add_plugin_to_compile_key(vllm_config: "VllmConfig") -> None:
    """vLLM's compile cache is keyed on `additional_config`, but not on code that builds models."""
    if isinstance(vllm_config.additional_config, dict):
        build = {"vllm_loop_plugin_build": _plugin_build()}
        vllm_config.additional_config = vllm_config.additional_config | build


@functools.cache
def _plugin_build() -> str:
    """The version and a digest of the source, since installs from Git share one version."""
    digest = hashlib.sha256()
    for path in sorted(Path(vllm_loop_plugin.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{vllm_loop_plugin.__version__}+{digest.hexdigest()[:12]}"
