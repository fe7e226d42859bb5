"""Checks the engine's settings for a looped model, before any worker starts."""

from typing import TYPE_CHECKING

from typing_extensions import override
from vllm.model_executor.models.config import VerifyAndUpdateConfig

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.base.cpu_fixes import why_no_prefix_cache
from vllm_loop_plugin.base.settings import Settings
from vllm_loop_plugin.base.tuned_paths import warn_of_path_off
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.families.sensenova.drafts import prepare_draft
from vllm_loop_plugin.loop.config import plan_of
from vllm_loop_plugin.loop.family import SENSENOVA
from vllm_loop_plugin.quantization.exclusions import exclude_dense_layers, quant_method

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = compat.get_logger(__name__)


class LoopedEngineConfig(VerifyAndUpdateConfig):
    """vLLM finds a hook by the first architecture, so this one also runs the stock model's."""

    @staticmethod
    @override
    def verify_and_update_model_config(model_config: "ModelConfig") -> None:
        if stock := compat.stock_config_hook(model_config.architectures[-1]):
            stock.verify_and_update_model_config(model_config)

    @staticmethod
    @override
    def verify_and_update_config(vllm_config: "VllmConfig") -> None:
        model_config = vllm_config.model_config
        if why_not := why_no_prefix_cache(vllm_config):
            vllm_config.cache_config.enable_prefix_caching = False
            warn_of_path_off("prefix caching", why_not)
        if stock := compat.stock_config_hook(model_config.architectures[-1]):
            stock.verify_and_update_config(vllm_config)
        Settings.parse(vllm_config.additional_config)
        _refuse_unsupported(vllm_config)
        add_to_compile_key(vllm_config)
        plan = plan_of(model_config.hf_config)
        if model_config.architecture in SENSENOVA:
            _complete_exclusions(model_config)
        if vllm_config.speculative_config is not None:
            prepare_draft(vllm_config, plan)
        logger.info("Loop plan: %s", plan)


def _complete_exclusions(model_config: "ModelConfig") -> None:
    """`loop_fp4` reads a list as it was meant. vLLM's AWQ and FP8 need each layer's full name."""
    if quant_method(model_config.hf_config) in ("awq", "fp8"):
        stored = Checkpoint.of(model_config)
        exclude_dense_layers(model_config.hf_config, stored.tensors)


def _refuse_unsupported(vllm_config: "VllmConfig") -> None:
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
