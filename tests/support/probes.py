"""Looks inside an engine for `run_engine(probe=...)`. The prompt is too long for a CUDA graph."""

import contextlib
from unittest import mock

import torch

from tests.support.engine import answer
from tests.support.requests import unequal_prompts

PROMPT = unequal_prompts(600)[0].prompt[::-1]
NEXT_TOKEN = 7


def _runner(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def draft(llm):
    runner = _runner(llm)
    return (getattr(runner, "speculator", None) or runner.drafter).model


def _prefill(llm):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, allowed_token_ids=[NEXT_TOKEN], detokenize=False)
    llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)


def _rows_of_prompt(calls):
    """A hybrid model's prefill may stop at a cache block's border."""
    return torch.cat(calls)[: len(PROMPT)].float().cpu()


def mtp_logits(llm):
    head, calls = draft(llm), []

    def record(*args, **kwargs):
        hidden_states = type(head).forward(head, *args, **kwargs)
        if len(hidden_states) > 8:  # not a further draft token
            calls.append(head.compute_logits(hidden_states))
        return hidden_states

    head.forward = record
    _prefill(llm)
    return _rows_of_prompt(calls)


def dflash_features(llm):
    calls = []
    draft(llm).model.fc.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].clone()))
    _prefill(llm)
    return _rows_of_prompt(calls)


def target_features(taps, llm):
    """What the target would hand a draft, on an engine that cannot run one."""
    model, calls = llm.apply_model(lambda model: model)[0], []

    def record(module, inputs, output):
        calls.append(torch.cat(output[1], dim=1))
        return output[0]

    model.set_aux_hidden_state_layers(taps)
    model.register_forward_hook(record)
    _prefill(llm)
    return _rows_of_prompt(calls)


def draft_counts(llm):
    """Tokens drafted, and accepted."""
    values = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return [values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")]


def cached_values(llm):
    """How many values a token takes in all caches."""
    config = llm.llm_engine.vllm_config
    caches = [layer.kv_cache for layer in config.compilation_config.static_forward_context.values()]
    tokens = config.cache_config.num_gpu_blocks * config.cache_config.block_size
    return sum(cache.numel() for cache in caches) / tokens


def cache_bytes_per_token(llm):
    """From the specs by which the engine's attention layers were given their pages."""
    specs = [
        (len(group.layer_names), group.kv_cache_spec)
        for groups in _runner(llm).attn_groups
        for group in groups
    ]
    paged = ((count, spec) for count, spec in specs if hasattr(spec, "head_size"))
    return sum(count * spec.page_size_bytes / spec.block_size for count, spec in paged)


@contextlib.contextmanager
def recording_kernels():
    """Yields a set, which in the end has the name of each kernel that ran, in a graph or not."""
    names = set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        yield names
        torch.cuda.synchronize()
    names |= {event.name for event in profiler.events()}


def after_sleep_and_reload(llm, requests):
    """The answers after a level 2 sleep."""
    # vLLM asserts that the card's free memory grew, but other tests share the card.
    with mock.patch("torch.accelerator.get_memory_info", return_value=(1 << 30, 1 << 36)):
        llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    # vLLM keeps a small parameter that shares its allocation with a buffer. Real ones are lost.
    for parameter in _runner(llm).get_model().parameters():
        parameter.untyped_storage().fill_(0)
    llm.collective_rpc("reload_weights")
    llm.wake_up(tags=["kv_cache"])
    return answer(llm, requests)[0]
