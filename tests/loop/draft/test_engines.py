"""The loop as its own draft in real engines. Whatever is drafted, the answers are the target's."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support import HAS_GPU, depths, family_goldens, paths
from tests.support.depths import Transcript, at_depths
from tests.support.engine import TWO_RANKS, metric, run_engine
from tests.support.requests import BF16_LIMIT, Request, assert_match, unequal_prompts
from tests.support.v2_runner import newest_environment

pytestmark = pytest.mark.engine
smoke, full, cpu = pytest.mark.smoke, pytest.mark.full, pytest.mark.cpu
DRAFT = {"method": "loop", "num_speculative_tokens": 4}
# vLLM then accepts drafts whatever they are, so the answers rest on what the draft has computed.
MOSTLY_ACCEPTED = DRAFT | {
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.9, 0.8, 0.7, 0.6],
}
LONGEST = 320


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    environment = newest_environment(tmp_path_factory.mktemp("vllm"))
    return {"environment": environment, "max_num_seqs": 8, "max_model_len": LONGEST}


def acceptance(llm):
    names = ("spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens")
    accepted, drafted = (metric(llm, name) for name in names)
    return accepted / drafted


PROMPT, TEMPERATURE, SAMPLES = [5, 6, 7], 0.4, 1000 if HAS_GPU else 300


def sample(llm):
    from vllm import SamplingParams

    options = {"max_tokens": 3, "temperature": TEMPERATURE, "ignore_eos": True, "detokenize": False}
    params = [SamplingParams(seed=seed, **options) for seed in range(SAMPLES)]
    outputs = llm.generate([{"prompt_token_ids": PROMPT}] * SAMPLES, params, use_tqdm=False)
    return [tuple(output.outputs[0].token_ids) for output in outputs], acceptance(llm)


def surprises(model, passes, replies):
    """For each later token, how many standard deviations its count is from the model's chance.

    It counts how often that token was the likeliest one, of the target and of the draft in turn.
    """

    @functools.cache
    def chances(depth, start):
        (answer,) = model.at_depth(depth, [Request([*PROMPT, *start], steps=1)], [[0]])
        return (answer.decode[0] / TEMPERATURE).softmax(0)

    for place, depth in itertools.product((1, 2), (4, 3)):
        favourites = [(reply, int(chances(depth, reply[:place]).argmax())) for reply in replies]
        count = sum(reply[place] == token for reply, token in favourites)
        p = torch.stack([chances(passes, reply[:place])[token] for reply, token in favourites])
        yield float((count - p.sum()).abs() / (p * (1 - p)).sum().sqrt())


@smoke
@pytest.mark.parametrize(
    ("name", "variant"),
    [("ouro", "default"), ("ouro", "threshold"), ("huginn", "default")],
    ids=["ouro", "gate", "huginn"],
)
def test_a_draft_that_is_nearly_always_wrong(name, variant, engine, tmp_path):
    requests, expected = family_goldens.requests_and_answers(name, variant)
    args = engine | {"hf_overrides": family_goldens.read_case(name)["variants"][variant]}
    args |= {"speculative_config": DRAFT, "max_model_len": 256}
    run = run_engine(family_goldens.write_case(name, tmp_path), requests, probe=acceptance, **args)
    assert_match(run.answers, expected, family_goldens.BF16_LIMIT)
    assert run.probed < 0.2
    assert ("draft steps in CUDA graphs" in paths.logged(run.log).on) == HAS_GPU


def decode_greedily(llm):
    transcript = Transcript()
    transcript.ask(llm, unequal_prompts(20, 9, 33, steps=20, forced_token=None))
    return transcript, acceptance(llm)


@smoke
def test_a_draft_that_is_nearly_always_right(engine, tmp_path):
    model = depths.write_model("qwen3", tmp_path, scale=0.02)
    run = run_engine(tmp_path, [], probe=decode_greedily, speculative_config=DRAFT, **engine)
    transcript, accepted = run.probed
    transcript.assert_right(model, BF16_LIMIT)
    assert accepted > 0.85


@smoke
def test_sampled_replies_have_the_targets_frequencies(engine, tmp_path):
    model = depths.write_model("ouro", tmp_path)
    args = engine | {"speculative_config": DRAFT | {"draft_passes": 3}, "max_num_seqs": 32}
    replies, accepted = run_engine(tmp_path, [], probe=sample, **args).probed
    assert 0.03 < accepted < 0.9  # so both of the sampler's outcomes count
    assert max(surprises(model, 4, replies)) < 4
    assert max(surprises(model, 3, replies)) > 6  # the draft's own chances would show


def visits_of_verification(llm):
    """The number of visits that attend in the steps of five tokens."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl as Backend

    with mock.patch.object(Backend, "forward", autospec=True, side_effect=Backend.forward) as spy:
        Transcript().ask(llm, unequal_prompts(9, steps=12))
    calls = (call.args for call in spy.call_args_list)
    return len({layer for _, layer, q, _, _, _, metadata in calls if len(q) == 5 and metadata})


def everything(passes, llm):
    transcript, facts = Transcript(), {}
    # On a GPU, Ouro drafts for eight requests on its own kernels, but verifies on vLLM's.
    for count in (1, 3, 8):
        lengths = itertools.islice(itertools.cycle((5, 40, 17)), count)
        transcript.ask(llm, unequal_prompts(*lengths, steps=14))
    transcript.ask(llm, at_depths(unequal_prompts(9, 8, 7, 6, steps=14), [1, 2, passes, None]))
    transcript.ask(llm, at_depths(unequal_prompts(9, steps=14), [2]))
    (last,) = unequal_prompts(LONGEST - 13, steps=13, decode_only=True)
    transcript.ask(llm, [last])
    (first,) = unequal_prompts(120, steps=20, decode_only=True)
    transcript.ask(llm, [first])
    again = replace(first, prompt=[*first.prompt, *transcript.tokens[-1], 1, 2], steps=6)
    (facts["cached"],) = transcript.ask(llm, [again])
    facts["preemptions"] = depths.ask_with_a_full_cache(llm, transcript, [None, 1, 2, None])
    facts["accepted"] = acceptance(llm)
    if not HAS_GPU:  # a CUDA graph runs no Python
        facts["verified"] = visits_of_verification(llm)
    return transcript, facts


def and_cancelling(passes, llm):
    cancelling = depths.cancel_at_random(llm, passes)
    transcript, facts = everything(passes, llm)
    return transcript, facts | {"cancelling": cancelling}


@pytest.mark.parametrize(
    ("kind", "draft_passes", "args", "verified"),
    [
        pytest.param("ouro", 1, {}, 6, id="ouro", marks=smoke),
        pytest.param(
            "llama", 2, {"model_impl": "transformers"}, 5, id="backend", marks=[smoke, full]
        ),
        pytest.param("qwen3_moe", 1, {}, 8, id="experts", marks=[smoke, full]),
    ],
)
def test_verification_goes_on_from_the_draft(kind, draft_passes, args, verified, engine, tmp_path):
    model = depths.write_model(kind, tmp_path)
    args = engine | args | {"speculative_config": MOSTLY_ACCEPTED | {"draft_passes": draft_passes}}
    probe = functools.partial(and_cancelling, model.passes)
    run = run_engine(tmp_path, [], probe=probe, **args)
    transcript, facts = run.probed
    transcript.assert_right(model, family_goldens.BF16_LIMIT if kind == "ouro" else BF16_LIMIT)
    assert facts["accepted"] > 0.5
    assert facts["cached"] >= 128  # with tokens that were drafted
    assert facts["preemptions"] > 0
    assert facts.get("verified", verified) == verified
    finished, cancelled, usage = facts["cancelling"]
    assert (finished + cancelled, usage) == (200, 0)


@full
@pytest.mark.parametrize(
    ("kind", "args"),
    [
        pytest.param("gemma3_text", {}, id="windows"),
        pytest.param("qwen3", TWO_RANKS, id="two-ranks", marks=cpu),
    ],
)
def test_other_engines(kind, args, engine, tmp_path):
    model = depths.write_model(kind, tmp_path)
    requests = unequal_prompts(70, 9, steps=30)
    args = engine | args | {"long_prefill_token_threshold": 16}
    run = run_engine(tmp_path, requests, speculative_config=MOSTLY_ACCEPTED, **args)
    assert_match(run.answers, model.answer(requests, run.tokens))
