"""Looped models with an oracle for each depth, and what the tests of depths and drafts ask."""

import json
import random
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from tests.support import HAS_GPU, families, family_goldens, goldens, looped_llama, oracle
from tests.support import quantize as q
from tests.support.engine import answer, metric
from tests.support.requests import assert_match, unequal_prompts

RANGE = {"start": 1, "end": 4}


class Model(NamedTuple):
    passes: int
    at_depth: Callable  # takes a depth, requests and their tokens, and gives the right answers

    def answer(self, requests, tokens):
        return [
            self.at_depth(request.passes or self.passes, [request], [got])[0]
            for request, got in zip(requests, tokens, strict=True)
        ]


def write_model(kind, folder, **changes):
    """`changes` are for Ouro's config, or for an ordinary model's `loop_settings`."""
    if kind == "ouro":
        family_goldens.write_case(kind, folder, **changes)
        config = json.loads((folder / "config.json").read_text())
        tensors = oracle.read_tensors(folder)

        def at_depth(passes, requests, tokens):
            at = config | {"total_ut_steps": passes}
            return looped_llama.answer(kind, at, tensors, requests, tokens)

        return Model(4, at_depth)
    if kind == "sensenova":
        goldens.write_case("release", folder)
        plan = json.loads((folder / "config.json").read_text())["loop_settings"]
        twins = [oracle.sensenova(folder, loop_settings=plan | {"eval_count": n}) for n in (1, 2)]
    else:
        model, plan = families.write_model(kind, folder), RANGE | changes
        q.update_config(folder, loop_settings=plan | {"eval_count": 3})
        twins = [oracle.copy_out(model, plan | {"eval_count": n}) for n in (1, 2, 3)]
    return Model(len(twins), lambda n, asked, got: oracle.answer(twins[n - 1], asked, tokens=got))


class Transcript:
    """All that an engine was asked and has answered."""

    def __init__(self):
        self.requests, self.answers, self.tokens = [], [], []

    def ask(self, llm, requests):
        """Returns each request's number of cached tokens."""
        answers, tokens, cached = answer(llm, requests)
        self.requests += requests
        self.answers += answers
        self.tokens += tokens
        return cached

    def assert_right(self, model, limit):
        assert_match(self.answers, model.answer(self.requests, self.tokens), limit)


def at_depths(requests, depths):
    return [replace(request, passes=n) for request, n in zip(requests, depths, strict=False)]


def ask_mixed_batches(llm, transcript, passes):
    """On a GPU the short prompts run in piecewise CUDA graphs, and the long ones in none."""
    every = [None, *range(1, passes + 1)]
    for depths in (every, *([n, n] for n in every[1:]), every[1:-1]):
        for lengths in ((3, 2, 4, 2, 3), (90, 37, 21, 50, 9))[not HAS_GPU :]:
            transcript.ask(llm, at_depths(unequal_prompts(*lengths, steps=5), depths))


def ask_after_other_depths(llm, transcript, passes, length):
    """Returns the cached tokens of one prompt at each depth in turn, twice over."""
    (prompt,) = unequal_prompts(length, steps=3, decode_only=True)
    turns = at_depths([prompt] * passes, range(1, passes + 1))
    first = [transcript.ask(llm, [request])[0] for request in turns]
    return first, transcript.ask(llm, turns)


def ask_with_a_full_cache(llm, transcript, depths):
    """The cache holds the prompts, but not what they generate. Returns the preemptions."""
    engine = llm.llm_engine
    scheduler, step = engine.engine_core.engine_core.scheduler, engine.step
    pool, taken = scheduler.kv_cache_manager.block_pool, []

    def step_and_fill():
        outputs = step()
        if not (taken or scheduler.waiting):
            taken.extend(pool.get_new_blocks(pool.get_num_free_blocks()))
        return outputs

    lengths = [engine.vllm_config.cache_config.block_size - 12] * len(depths)
    with mock.patch.object(engine, "step", step_and_fill):
        transcript.ask(
            llm, at_depths(unequal_prompts(*lengths, steps=20, decode_only=True), depths)
        )
    pool.free_blocks(taken)
    return metric(llm, "num_preemptions")


def cancel_at_random(llm, passes, count=200):
    """Returns how many requests finished and how many were cancelled, and the cache's use."""
    from vllm import SamplingParams

    engine, draw = llm.llm_engine, random.Random(0)
    waiting, running, finished, cancelled = list(map(str, range(count))), [], 0, 0
    while waiting or running:
        while waiting and len(running) < 10:
            params = SamplingParams(
                temperature=draw.choice((0, 1)),
                max_tokens=draw.randint(1, 6),
                extra_args={"loop_passes": draw.randint(1, passes)},
            )
            tokens = [draw.randrange(256) for _ in range(draw.randint(1, 30))]
            running.append(waiting.pop())
            engine.add_request(running[-1], {"type": "token", "prompt_token_ids": tokens}, params)
        for output in engine.step():
            if output.finished:
                running.remove(output.request_id)
                finished += 1
        if running:
            engine.abort_request([running.pop(draw.randrange(len(running)))])
            cancelled += 1
    for _ in range(3):  # steps that were under way
        engine.step()
    return finished, cancelled, engine.engine_core.engine_core.scheduler.kv_cache_manager.usage
