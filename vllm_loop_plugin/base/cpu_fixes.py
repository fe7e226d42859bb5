"""Works around bugs in vLLM's CPU engine that give a wrong result or let a request kill it."""

import importlib.util
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.base.patches import wrap

_V1_RUNNER = "vllm.v1.worker.cpu_model_runner"


def fix_cpu_engine(vllm_config: VllmConfig) -> None:
    """Call this while one of the plugin's models is built. It can be repeated."""
    if not current_platform.is_cpu():
        return
    if why_not := why_no_prefix_cache(vllm_config):
        raise ValueError(f"Pass --no-enable-prefix-caching: {why_not}.")
    if vllm_config.lora_config is not None:
        _keep_adapters_to_their_requests()
    if importlib.util.find_spec(_V1_RUNNER):  # 0.36 has another runner, and other kernels
        runner = importlib.import_module(_V1_RUNNER).CPUModelRunner
        _let_deltanet_take_a_single_token()
        _draw_nothing_for_unfinished_prefills(runner)
        _score_each_prompt_with_its_adapter(runner)
        _verify_drafts_at_the_requests_temperature()


def why_no_prefix_cache(vllm_config: VllmConfig) -> str | None:
    """Returns a reason if prefix caching is on and the first request would crash with it."""
    from vllm.triton_utils import HAS_TRITON

    has_both = vllm_config.speculative_config and vllm_config.cache_config.enable_prefix_caching
    lacks_triton = current_platform.is_cpu() and not HAS_TRITON
    if lacks_triton and has_both and vllm_config.model_config.is_hybrid:
        return "with drafts, vLLM copies recurrent states in Triton, which this CPU engine lacks"
    return None


def _keep_adapters_to_their_requests() -> None:
    """A token with no adapter has slot -1, which PyTorch reads as the last adapter's."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    def expand(
        upstream: Any,
        x: Tensor,
        weights: Tensor,
        out: Tensor,
        slots: Tensor,
        *args: Any,
        **more: Any,
    ) -> None:
        upstream(torch.where(slots[:, None] < 0, 0, x), weights, out, slots, *args, **more)

    for module in (lora_ops, punica_cpu):  # prefill uses the first, and decode the second
        for name in ("bgmv_expand", "bgmv_expand_slice"):
            wrap(module, name, expand)


def _let_deltanet_take_a_single_token() -> None:
    """DeltaNet's kernels check strides, and `contiguous` leaves a single row's stride alone."""
    from vllm import _custom_ops

    def restride(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def convolve(upstream: Any, x: Tensor, **kwargs: Any) -> Tensor:
        return upstream(restride(x.T).T if x.shape[-1] == 1 else x, **kwargs)  # [channels, tokens]

    def update(upstream: Any, initial_state_indices: Tensor, **kwargs: Any) -> Tensor:
        return upstream(initial_state_indices=restride(initial_state_indices), **kwargs)

    wrap(_custom_ops, "causal_conv1d_fwd_cpu", convolve)
    wrap(_custom_ops, "fused_sigmoid_gating_delta_rule_update_cpu", update)


def _draw_nothing_for_unfinished_prefills(runner_class: type) -> None:
    """vLLM samples after each prefill chunk, then rewinds the generator by a CUDA-only call."""

    def sample(upstream: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators, is_unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        waiting = {row: generators.pop(row) for row in list(generators) if is_unfinished[row]}
        try:
            return upstream(runner, *args, **kwargs)
        finally:
            generators.update(waiting)

    wrap(runner_class, "sample_tokens", sample)


def _score_each_prompt_with_its_adapter(runner_class: type) -> None:
    """vLLM picks the LM head's adapters for the sampled rows, and reuses them for prompts."""

    def score(upstream: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        if runner.lora_config is None:
            return upstream(runner, *args, **kwargs)
        asked, batch = runner.num_prompt_logprobs, runner.input_batch
        active = set(batch.lora_id_to_lora_request.values())
        scores: dict[str, Any] = {}
        unfinished: dict[str, int] = {}
        for request, count in asked.items():
            alone = runner.num_prompt_logprobs = {request: count}
            if (row := batch.req_id_to_index.get(request)) is not None:
                # A batch of one token: its adapter then stands for every row.
                adapter = (int(batch.request_lora_mapping[row]),)
                runner._set_active_loras(adapter, adapter, active)
                scores |= upstream(runner, *args, **kwargs)
            unfinished |= alone  # vLLM removes a request whose prompt has ended
        runner.num_prompt_logprobs = unfinished
        return scores

    wrap(runner_class, "_get_prompt_logprobs_dict", score)


def _verify_drafts_at_the_requests_temperature() -> None:
    """vLLM's kernel writes to a copy, so drafts get no temperature, top-k or top-p."""
    rejection_sampler = importlib.import_module("vllm.v1.sample.rejection_sampler")

    def expand(
        _: Any, x: Tensor, ends: Tensor, tokens: int, replace_from: int = 0, replace_to: int = 0
    ) -> Tensor:
        counts = ends.diff(prepend=ends.new_zeros(1))
        return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts)

    def constrain(upstream: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Top-k fails on a step with no drafts, such as a prefill."""
        return upstream(logits, *args, **kwargs) if len(logits) else logits

    wrap(rejection_sampler, "expand_batch_to_tokens", expand)
    wrap(rejection_sampler, "apply_sampling_constraints", constrain)
