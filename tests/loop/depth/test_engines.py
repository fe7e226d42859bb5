"""Depth per request in real engines, against an oracle at each depth."""

import functools
from dataclasses import replace

import pytest

from tests.support import depths, family_goldens
from tests.support.depths import Transcript, at_depths
from tests.support.engine import TWO_RANKS, TWO_STAGES, answer, run_engine
from tests.support.requests import BF16_LIMIT, assert_match, distances, unequal_prompts
from tests.support.v2_runner import V2_ENVIRONMENT

pytestmark = pytest.mark.engine
smoke, full, cpu = pytest.mark.smoke, pytest.mark.full, pytest.mark.cpu
ENGINE = {"environment": V2_ENVIRONMENT, "max_num_seqs": 8, "max_model_len": 384}


def caches_written(llm, passes):
    """The number of visits whose cache a request of this depth changes."""
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    before = [layer.kv_cache.clone() for layer in layers]
    answer(llm, at_depths(unequal_prompts(3 + passes, steps=3, forced_token=passes), [passes]))
    return sum(not layer.kv_cache.equal(old) for layer, old in zip(layers, before, strict=True))


def everything(passes, llm):
    transcript, facts = Transcript(), {}
    facts["cached"] = depths.ask_after_other_depths(llm, transcript, passes, 300)
    depths.ask_mixed_batches(llm, transcript, passes)
    (salted,) = unequal_prompts(300, steps=2, decode_only=True)
    tries = [("loop_passes=1:", None), ("mine", 1), ("mine", 1), ("loop_passes=1:mine", None)]
    facts["salted"] = [
        transcript.ask(llm, [replace(salted, salt=salt, passes=n)])[0] > 0 for salt, n in tries
    ]
    facts["preemptions"] = depths.ask_with_a_full_cache(llm, transcript, [1, passes, passes - 1, 1])
    facts["cancelling"] = depths.cancel_at_random(llm, passes)
    transcript.ask(llm, at_depths(unequal_prompts(20, 30, steps=3), [1, passes]))
    if passes == 4:
        facts["written"] = [caches_written(llm, n) for n in range(1, 5)]
    return transcript, facts


@smoke
@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        ("ouro", family_goldens.BF16_LIMIT),
        pytest.param("sensenova", BF16_LIMIT, marks=full),
    ],
    ids=["ouro", "sensenova"],
)
def test_mixed_depths_with_prefix_hits_preemption_and_cancelling(kind, limit, tmp_path):
    model = depths.write_model(kind, tmp_path)
    probe = functools.partial(everything, model.passes)
    run = run_engine(tmp_path, [], probe=probe, **ENGINE)
    transcript, facts = run.probed
    transcript.assert_right(model, limit)
    first, again = facts["cached"]
    assert not any(first)
    assert min(again) >= 128
    assert facts["salted"] == [False, False, True, False]
    assert facts["preemptions"] > 0
    finished, cancelled, usage = facts["cancelling"]
    assert (finished + cancelled, usage) == (200, 0)
    assert min(finished, cancelled) > 30
    assert facts.get("written", [2, 4, 6, 8]) == [2, 4, 6, 8]

    (request,), tokens = unequal_prompts(20), [[7] * 8]
    shallow, deep = (model.at_depth(n, [request], tokens) for n in (model.passes - 1, model.passes))
    assert min(distances(shallow, deep).values()) > 3 * limit


def mixed_batches(passes, llm):
    transcript = Transcript()
    depths.ask_mixed_batches(llm, transcript, passes)
    return transcript


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        pytest.param("llama", {"model_impl": "transformers"}, id="backend", marks=smoke),
        pytest.param("qwen3_moe", {}, id="experts", marks=[smoke, full]),
        pytest.param("gemma3_text", {"long_prefill_token_threshold": 16}, id="chunks", marks=full),
        pytest.param("nemotron_h", {}, id="nemotron", marks=full),
        pytest.param("qwen3", TWO_RANKS, id="two-ranks", marks=[cpu, full]),
        pytest.param("qwen3", TWO_STAGES, id="two-stages", marks=[cpu, full]),
    ],
)
def test_an_ordinary_decoder(kind, args, tmp_path):
    model = depths.write_model(kind, tmp_path)
    args = ENGINE | args
    if "pipeline_parallel_size" in args:
        args["environment"] = V2_ENVIRONMENT | {"VLLM_PP_LAYER_PARTITION": "4,2"}
    run = run_engine(tmp_path, [], probe=functools.partial(mixed_batches, 3), **args)
    run.probed.assert_right(model, BF16_LIMIT)


@smoke
def test_ouros_gate_chooses_among_a_requests_own_passes(tmp_path):
    """In BF16, only the goldens' tokens keep clear of the threshold."""
    model = depths.write_model("ouro", tmp_path, early_exit_threshold=0.5)
    (request, *_), _ = family_goldens.requests_and_answers("ouro", "threshold")
    requests = at_depths([replace(request, prompt=request.prompt[:28], steps=13)] * 4, range(1, 5))

    batches = [requests, *([each] for each in requests)]
    run = run_engine(tmp_path, [], probe=functools.partial(in_turn, batches), **ENGINE)
    run.probed.assert_right(model, family_goldens.BF16_LIMIT)


def in_turn(batches, llm):
    transcript = Transcript()
    for batch in batches:
        transcript.ask(llm, batch)
    return transcript


@pytest.mark.parametrize(
    ("name", "variants"),
    [
        pytest.param("huginn", {1: "depth-1", 4: "default", 8: "depth-8"}, marks=smoke),
        pytest.param("nanbeige", {1: "depth-1", 2: "default", 3: "depth-3"}, marks=full),
    ],
    ids=["huginn", "nanbeige"],
)
def test_a_published_family_gives_its_publishers_outputs(name, variants, tmp_path):
    cases = {n: family_goldens.requests_and_answers(name, each) for n, each in variants.items()}
    requests = [replace(asked[1], passes=n) for n, (asked, _) in cases.items()]
    expected = [answers[1] for _, answers in cases.values()]
    deepest = family_goldens.read_case(name)["variants"][variants[max(variants)]]
    probe = functools.partial(in_turn, [requests, requests[:2], requests[:1]])
    args = ENGINE | {"hf_overrides": deepest, "max_model_len": 256}
    run = run_engine(family_goldens.write_case(name, tmp_path), [], probe=probe, **args)
    assert_match(
        run.probed.answers, expected + expected[:2] + expected[:1], family_goldens.BF16_LIMIT
    )
