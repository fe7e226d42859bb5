"""Checks the engine's settings for a looped model, before any worker starts."""

from typing_extensions import override
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.base.cpu_fixes import why_no_prefix_cache
from vllm_loop_plugin.base.registry import config_hooks
from vllm_loop_plugin.base.settings import Settings
from vllm_loop_plugin.base.tuned_paths import warn_of_path_off
from vllm_loop_plugin.base.validation import refuse_flags
from vllm_loop_plugin.loop.connectors import configure_connectors
from vllm_loop_plugin.loop.draft import METHOD, method_of
from vllm_loop_plugin.loop.draft.settings import refuse_with_the_draft
from vllm_loop_plugin.loop.family import selected_family
from vllm_loop_plugin.loop.stages import why_not_these_stages

logger = compat.get_logger(__name__)


class LoopedEngineConfig(VerifyAndUpdateConfig):
    """vLLM runs only the first architecture's hook, so this one also runs the upstream model's."""

    @staticmethod
    @override
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        if upstream := config_hooks().get(model_config.architectures[-1]):
            upstream.verify_and_update_model_config(model_config)

    @staticmethod
    @override
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        model_config, speculation = vllm_config.model_config, vllm_config.speculative_config
        if why_not := why_no_prefix_cache(vllm_config):
            vllm_config.cache_config.enable_prefix_caching = False
            warn_of_path_off("prefix caching", why_not)
        if upstream := config_hooks().get(model_config.architectures[-1]):
            upstream.verify_and_update_config(vllm_config)
        Settings.of(vllm_config.additional_config)
        _refuse_unsupported(vllm_config)
        configure_connectors(vllm_config)
        add_to_compile_key(vllm_config)
        family = selected_family(model_config.hf_config)
        method = method_of(speculation)
        if speculation is not None and method not in family.draft_methods:
            raise ValueError(
                f"The method in --speculative-config is {method!r}, which has not been "
                "tested with this looped model. Remove the flag, or use "
                f"{' or '.join(family.draft_methods)}."
            )
        if method == METHOD:
            refuse_with_the_draft(vllm_config)
        family.configure_engine(vllm_config)
        logger.info("Loop plan: %s", family.plan(model_config.hf_config))


def _refuse_unsupported(vllm_config: VllmConfig) -> None:
    stages = vllm_config.parallel_config.pipeline_parallel_size
    load_format = vllm_config.load_config.load_format
    why_not_staged = why_not_these_stages(vllm_config) or ""
    flags = [
        (why_not_staged, f"--pipeline-parallel-size {stages}", why_not_staged),
        (
            vllm_config.offload_config.prefetch.offload_group_size > 0,
            "--offload-group-size",
            "it expects each layer to run once. Use --cpu-offload-gb.",
        ),
        (
            "sharded" in load_format,
            f"--load-format {load_format}",
            "its files do not record shared layers. Load the original checkpoint.",
        ),
        (
            vllm_config.aux_output_config.enable_return_routed_experts,
            "--enable-return-routed-experts",
            "a later visit would overwrite an earlier one's experts. Remove the flag.",
        ),
    ]
    refuse_flags("a looped model", flags)
