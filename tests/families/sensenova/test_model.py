"""SenseNova-Loop in a real engine, against the publisher's outputs and against transformers."""

import importlib.util

import pytest

from tests.support import goldens, oracle
from tests.support.engine import CHUNKS_OF_64, TWO_RANKS, run_engine
from tests.support.requests import BF16_LIMIT, assert_match, assert_within, unequal_prompts

engine, full, cpu, gpu = pytest.mark.engine, pytest.mark.full, pytest.mark.cpu, pytest.mark.gpu
REFERENCE_KERNELS = {"additional_config": {"vllm_loop_plugin": {"kernels": "reference"}}}


def routers(start, end, **changes):
    defaults = {"streams": 2, "iterations": 20, "fixed_identity": False}
    return {"start": start, "end": end} | defaults | changes


def loop(start, end, eval_count):
    return {"start": start, "end": end, "eval_count": eval_count}


@pytest.mark.parametrize("case", goldens.CASES)
def test_the_oracle_gives_the_publishers_outputs(case, tmp_path):
    model = oracle.sensenova(goldens.write_case(case, tmp_path))
    answers = oracle.answer(model, goldens.requests(case), tmp_path)
    errors = goldens.errors(case, *answers, rounded_like_the_file=True)
    assert_within(errors, 3e-4)  # a few values round the other way


@engine
@pytest.mark.parametrize(
    ("case", "args"),
    [
        *(pytest.param(case, {}, id=case) for case in goldens.CASES),
        *(pytest.param(case, CHUNKS_OF_64, id=f"{case}-chunks") for case in goldens.CASES),
        pytest.param("release", TWO_RANKS, id="release-tp2"),
        pytest.param("preview", TWO_RANKS, id="preview-tp2", marks=full),
        pytest.param("four-streams", TWO_RANKS, id="four-streams-tp2", marks=full),
        pytest.param("release", REFERENCE_KERNELS, id="release-reference", marks=[gpu, full]),
    ],
)
def test_golden_case_in_a_batch_of_unequal_prompts(case, args, tmp_path):
    folder = goldens.write_case(case, tmp_path)
    others = unequal_prompts(3, 131)
    run = run_engine(folder, goldens.requests(case) + others, **args)

    assert_within(goldens.errors(case, *run.answers[:2]), BF16_LIMIT)
    assert_match(run.answers[2:], oracle.answer(oracle.sensenova(folder), others))
    assert run.log.count("Loop plan: ") == 1


def private_ray(home):
    """The environment for a new cluster on the loopback address that asks no other host."""
    # Without this file Ray asks the clouds' metadata services, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    return {
        "HOME": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this selects the loopback
        "VLLM_HOST_IP": "127.0.0.1",
    }


def executor_name(llm):
    return type(llm.llm_engine.model_executor).__name__


@engine
@gpu  # vLLM has no Ray executor for CPUs
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_the_ray_executor(tmp_path):
    run = run_engine(
        goldens.write_case("release", tmp_path / "model"),
        goldens.requests("release"),
        probe=executor_name,
        environment=private_ray(tmp_path),
        distributed_executor_backend="ray",
    )
    assert_within(goldens.errors("release", *run.answers), BF16_LIMIT)
    assert run.probed.startswith("Ray")


@engine
@pytest.mark.parametrize(
    "config",
    [
        pytest.param(
            {"loop_settings": loop(0, 8, 2), "mhc": routers(0, 8, fixed_identity=True)},
            id="every-layer-looped-and-routed-with-identity",
        ),
        pytest.param(
            {
                "loop_settings": loop(3, 4, 4),
                "mhc": routers(5, 8, streams=4, iterations=1, pre_scale=1.7),
                "architectures": ["Qwen3_5LoopForConditionalGeneration"],
            },
            id="routers-after-the-loop-under-the-other-name",
        ),
        pytest.param({"loop_settings": loop(1, 8, 2), "mhc": None}, id="no-routers"),
        pytest.param(
            {"loop_settings": loop(4, 7, 2), "mhc": routers(1, 2, iterations=45)},
            id="one-routed-layer-before-the-loop",
            marks=full,
        ),
    ],
)
def test_other_plans_match_transformers(config, tmp_path):
    folder = goldens.write_case("release", tmp_path, **config)
    requests = unequal_prompts(150, 37)
    run = run_engine(folder, requests, **CHUNKS_OF_64)

    assert_match(run.answers, oracle.answer(oracle.sensenova(folder), requests))
    assert run.num_caches == len(oracle.visits_of(config["loop_settings"], 8))
    stored_bytes = sum(tensor.nbytes for tensor in oracle.read_tensors(folder).values())
    assert run.weight_bytes == pytest.approx(stored_bytes, rel=0.001)
