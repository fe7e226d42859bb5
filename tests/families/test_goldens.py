"""Every published looped family, against its publisher's outputs, with vLLM's features."""

import functools
from dataclasses import replace

import pytest

from tests.support import family_goldens as goldens
from tests.support.engine import TWO_RANKS, answer, run_engine
from tests.support.requests import assert_match, unequal_prompts

pytestmark = pytest.mark.engine
full = pytest.mark.full


def assert_golden(name, variant, folder, **args):
    requests, expected = goldens.requests_and_answers(name, variant)
    overrides = goldens.read_case(name)["variants"][variant]
    args |= {"hf_overrides": overrides, "max_model_len": 256}
    run = run_engine(goldens.write_case(name, folder), requests, **args)
    assert_match(run.answers, expected, goldens.BF16_LIMIT)
    return run


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        pytest.param(name, variant, marks=() if variant == "default" else full)
        for name in goldens.CASES
        for variant in goldens.read_case(name)["variants"]
        if name != "ouro"  # test_ouro.py has its variants
    ],
)
def test_matches_the_publishers_code(name, variant, tmp_path):
    run = assert_golden(name, variant, tmp_path)
    assert f"Loop plan: {run.num_caches} visits" in run.log


@full
@pytest.mark.parametrize("name", goldens.CASES)
@pytest.mark.parametrize(
    "args", [{"long_prefill_token_threshold": 7}, TWO_RANKS], ids=["in-chunks", "two-ranks"]
)
def test_in_chunks_and_on_two_ranks(name, args, tmp_path):
    assert_golden(name, "default", tmp_path, **args)


def without_the_prefix_cache(requests, llm):
    assert llm.reset_prefix_cache()
    answers, _, cached = answer(llm, requests)
    assert cached == [0]
    return answers


@full
@pytest.mark.parametrize("name", goldens.CASES)
def test_a_prefix_hit_changes_nothing(name, tmp_path):
    """The goldens are shorter than a block of the cache."""
    (first,) = unequal_prompts(200, decode_only=True)
    second = [replace(first, prompt=[*first.prompt[:190], *range(30)])]
    args = {"probe": functools.partial(without_the_prefix_cache, second), "max_model_len": 256}
    run = run_engine(goldens.write_case(name, tmp_path), second, earlier=[first], **args)
    assert run.cached_tokens[0] >= 128
    assert_match(run.answers, run.probed)
