"""Which engines can give each request a depth. The front end and the workers both ask here."""

from vllm import envs

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.loop.family import plan_of

NO_SINGLE_RANGE = "its plan does not repeat one range of layers"


def why_no_depth(vllm_config: VllmConfig) -> str | None:
    """Takes a looped model's finished config."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    speculation = vllm_config.speculative_config
    shares_experts = model.is_moe and parallel.data_parallel_size > 1
    splits_tokens = (
        parallel.use_ubatching
        or parallel.use_sequence_parallel_moe
        or parallel.prefill_context_parallel_size > 1
    )
    return first_reason(
        (plan_of(model.hf_config).loop is None, NO_SINGLE_RANGE),
        (model.runner_type != "generate", "it does not generate text"),
        (not compat.has_gpu_model_runner_v2(vllm_config), "it is not on vLLM's V2 model runner"),
        (envs.VLLM_USE_RUST_FRONTEND, "VLLM_USE_RUST_FRONTEND is set"),
        (shares_experts, "data-parallel ranks share its experts, and must run the same passes"),
        (splits_tokens, "it splits a step's tokens over ranks or microbatches"),
        (_may_reorder_passes(vllm_config), "its compiler may move work from one pass to another"),
        (
            vllm_config.load_config.load_format == "tensorizer",
            "--load-format tensorizer skips the step that marks the passes",
        ),
        (vllm_config.cache_config.use_replayssm, "--use-replayssm plans all passes as one"),
        (getattr(speculation, "method", None) == "dflash", "a DFlash draft reads every pass"),
        (
            getattr(speculation, "enable_adaptive_verification", False),
            "adaptive verification decides each step's lengths on the GPU",
        ),
        (
            "ExampleConnector" in repr(vllm_config.kv_transfer_config),
            "ExampleConnector would mix the caches of different depths",
        ),
    )


def _may_reorder_passes(vllm_config: VllmConfig) -> bool:
    """Unless vLLM splits the traced graph at the boundaries, a skipped part may hold other work."""
    from vllm.config import CompilationMode

    compilation = vllm_config.compilation_config
    if compilation.mode == CompilationMode.VLLM_COMPILE:
        return bool(compilation.use_inductor_graph_partition and compilation.cudagraph_mode)
    is_traced_once = compilation.mode == CompilationMode.DYNAMO_TRACE_ONCE
    is_compiled_whole = compilation.mode == CompilationMode.STOCK_TORCH_COMPILE
    return is_compiled_whole or bool(is_traced_once and compilation.cudagraph_mode)
