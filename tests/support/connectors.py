"""Sends a prefix through an engine's KV connector, for `run_engine(probe=...)`."""

import time
from typing import NamedTuple

import torch

from tests.support import HAS_GPU
from tests.support.engine import answer, metric
from tests.support.requests import LogProbs, Request, unequal_prompts

OFFLOADS = {} if HAS_GPU else {"worker_cls": "tests.support.host_copies.CopyingWorker"}
TAIL = [40, 50, 60]  # of the prompt, after its last whole block


class RoundTrip(NamedTuple):
    request: Request
    loaded_tokens: list[int]  # from the connector: at the first asking, and after a reset
    computed: list[LogProbs]
    restored: list[LogProbs]
    without: dict[str, list[LogProbs]]  # by the name of the one restored cache that was erased


def _scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def _groups(llm):
    return [group.layer_names for group in _scheduler(llm).kv_cache_config.kv_cache_groups]


@torch.inference_mode()
def _erase(llm, name):
    """Zeroes the prefix cache's blocks in one cache. Other groups' caches share its memory."""
    from vllm.v1.core.kv_cache_utils import get_group_id

    config, pool = llm.llm_engine.vllm_config, _scheduler(llm).kv_cache_manager.block_pool
    hashed = (block for block in pool.blocks if block.block_hash is not None)
    blocks = [b.block_id for b in hashed if name in _groups(llm)[get_group_id(b.block_hash)]]
    assert blocks, name
    cache = config.compilation_config.static_forward_context[name].kv_cache
    for part in [cache] if torch.is_tensor(cache) else cache:  # a kernel may split each block
        part.unflatten(0, (len(pool.blocks), -1))[blocks] = 0


def _forget(llm):
    """Leaves the only copy of each prefix with the connector."""
    for _ in range(3):  # it stores in the background, and reports during later steps
        answer(llm, [Request([1, 2, 3])])
        time.sleep(0.2)
    for names in _groups(llm):
        for name in names:
            _erase(llm, name)
    assert llm.reset_prefix_cache()


def _ask(llm, request):
    """The answers, and how many tokens the connector supplied."""

    before = metric(llm, "external_prefix_cache_hits")
    return answer(llm, [request])[0], metric(llm, "external_prefix_cache_hits") - before


def round_trip(llm):
    block = llm.llm_engine.vllm_config.cache_config.block_size
    # The values of many different tokens would average out in attention, and a lost recurrent
    # state would fade during a long tail.
    (drawn,) = unequal_prompts((1 + 128 // block) * block)
    request = Request([token % 3 for token in drawn.prompt] + TAIL, decode_only=True)
    computed, at_first = _ask(llm, request)
    _forget(llm)
    restored, after_reset = _ask(llm, request)
    without = {}
    for name in (name for names in _groups(llm) for name in names if ".repeats." in name):
        _erase(llm, name)
        without[name] = answer(llm, [request])[0]
        _forget(llm)
        answer(llm, [request])
    return RoundTrip(request, [at_first, after_reset], computed, restored, without)
