"""`--use-replayssm` in a real engine. vLLM has it only on a GPU."""

from dataclasses import replace

import pytest

from tests.families.sensenova.test_drafts import speculation
from tests.support import goldens, oracle, paths
from tests.support.engine import answer, metric, run_engine
from tests.support.requests import BF16_LIMIT, assert_match, assert_within, unequal_prompts

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

(FIRST,) = unequal_prompts(100, steps=300, decode_only=True)
# The cache holds their prompts, but not what they generate.
CROWD = unequal_prompts(90, 101, 110, 123, steps=240, decode_only=True)
REAL_MTP = {"method": "mtp", "num_speculative_tokens": 2}


def hit_and_preempt(llm):
    """The prefix that is hit ends in tokens that were decoded, so it needs a flushed state."""
    (first,), (tokens,), _ = answer(llm, [FIRST])
    second = replace(FIRST, prompt=[*FIRST.prompt, *tokens, *range(10)], steps=40)
    (hit,), hit_tokens, (cached,) = answer(llm, [second])
    crowd, crowd_tokens, _ = answer(llm, CROWD)
    preemptions = metric(llm, "num_preemptions")
    asked = [FIRST, second, *CROWD], [tokens, *hit_tokens, *crowd_tokens]
    return *asked, [first, hit, *crowd], cached, preemptions


@pytest.mark.parametrize(
    ("draft", "buffer"),
    [
        pytest.param(None, 4, id="plain", marks=pytest.mark.smoke),
        pytest.param(REAL_MTP, 4, id="mtp-rejected"),
        pytest.param(speculation("mtp", 3), 16, id="mtp-accepted", marks=pytest.mark.smoke),
    ],
)
def test_long_decodes_prefix_hits_and_preemption(draft, buffer, tmp_path):
    twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    flags = {"use_replayssm": True, "replayssm_buffer_len": buffer, "speculative_config": draft}
    cache = {"num_gpu_blocks_override": 18, "max_model_len": 768}
    run = run_engine(tmp_path, goldens.requests("release"), probe=hit_and_preempt, **flags, **cache)
    if draft in (None, REAL_MTP):  # synthetic acceptance leaves the goldens' tokens
        assert len(run.answers[0].decode) > buffer
        assert_within(goldens.errors("release", *run.answers), BF16_LIMIT)
    requests, tokens, answers, cached, preemptions = run.probed
    assert_match(answers, oracle.answer(twin, requests, tokens=tokens))
    assert paths.logged(run.log).off == {}
    assert cached > len(FIRST.prompt)
    assert preemptions > 0
