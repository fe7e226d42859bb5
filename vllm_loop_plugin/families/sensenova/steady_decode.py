"""Decides whether an engine uses `decode_state.py`, which only a GPU worker can import."""

from typing import Any

from vllm.config import VllmConfig

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import find_lost_override
from vllm_loop_plugin.base.tuned_paths import TunedPaths, first_reason
from vllm_loop_plugin.kernels.runtime.support import why_no_gpu_kernels
from vllm_loop_plugin.loop.fused.step import has_whole_decode_graphs

STEADY_DECODE = "steady decode"
NO_WHOLE_GRAPHS = "decoding does not run in whole CUDA graphs"


def why_no_steady_decode(vllm_config: VllmConfig) -> str | None:
    if reason := why_no_gpu_kernels(vllm_config):
        return reason
    try:
        from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder as Builder

        from vllm_loop_plugin.families.sensenova.decode_state import SteadyDecodeState
    except ImportError as error:
        return f"vLLM has moved what it builds on ({error})"
    is_adaptive = getattr(vllm_config.speculative_config, "enable_adaptive_verification", False)
    return find_lost_override(SteadyDecodeState) or first_reason(
        (compat.why_not_v2_runner(vllm_config), "it needs vLLM's V2 model runner"),
        ("update_block_table" not in vars(Builder), "this vLLM cannot refresh DeltaNet's metadata"),
        (not has_whole_decode_graphs(vllm_config), NO_WHOLE_GRAPHS),
        (vllm_config.parallel_config.pipeline_parallel_size > 1, "the model runs in stages"),
        (is_adaptive, "adaptive verification decides each step's lengths on the GPU"),
    )


def offer_steady_decode(model: Any, paths: TunedPaths) -> None:
    """Gives the model its state class, and warns if vLLM runs a pass without asking for it."""
    from vllm_loop_plugin.families.sensenova.decode_state import SteadyDecodeState

    def get_model_state_cls() -> type:
        unasked.remove()
        return SteadyDecodeState

    def warn(*_: object) -> None:
        unasked.remove()
        paths.choose(STEADY_DECODE, "vLLM did not ask the model for its state")

    unasked = model.register_forward_pre_hook(warn)
    model.get_model_state_cls = get_model_state_cls
