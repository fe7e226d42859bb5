"""A compile cache left by one start must not make the next one wrong."""

import pytest

from tests.support import HAS_GPU, families, goldens, oracle
from tests.support.engine import run_engine
from tests.support.requests import assert_match, unequal_prompts

pytestmark = [pytest.mark.engine, pytest.mark.full]


def restarts(folder, plans, twin_for):
    """Starts an engine for each plan on one cache, checks it, and returns the logs."""
    requests, logs = unequal_prompts(70, 9), []
    for plan in plans:
        run = run_engine(
            folder,
            requests,
            environment={"VLLM_CACHE_ROOT": str(folder / "cache")},
            hf_overrides={"loop_settings": plan},
            enforce_eager=False,
        )
        assert_match(run.answers, oracle.answer(twin_for(plan), requests))
        logs.append(run.log)
    return logs


def test_looped_llama(tmp_path):
    model = families.write_model("llama", tmp_path)
    # As many visits in both plans: only the order tells the graphs apart.
    first, other = ({"start": start, "end": start + 2, "eval_count": 2} for start in (1, 3))
    logs = restarts(tmp_path, [first, first, other], lambda plan: oracle.copy_out(model, plan))
    if HAS_GPU:  # the CPU engine cannot read its cache back
        assert ["Directly load" in log for log in logs] == [False, True, False]


def test_sensenova(tmp_path):
    goldens.write_case("release", tmp_path)
    first, other = ({"start": 2, "end": 6, "eval_count": count} for count in (2, 3))
    restarts(
        tmp_path, [first, first, other], lambda plan: oracle.sensenova(tmp_path, loop_settings=plan)
    )
