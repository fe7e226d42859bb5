"""Pipeline parallelism: where a stage may start, and two stages against one."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader.utils import initialize_model

from tests.support import families, family_goldens, goldens, oracle
from tests.support.configs import engine_config, single_rank
from tests.support.engine import CHUNKS_OF_64, TWO_STAGES, run_engine
from tests.support.requests import FP32_LIMIT, assert_match, unequal_prompts
from vllm_loop_plugin.loop.plan import Plan

PARTITION = "VLLM_PP_LAYER_PARTITION"
# A loop in each half. The second stage skips its first layer, and repeats the one that it runs.
TWO_LOOPS = {"slices": [[0, 3], [1, 3], [4, 5], [4, 6]]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    families.write_model("llama", folder)
    return folder


def staged_config(folder, stages, **overrides):
    # With an executor named, vLLM does not count the GPUs first.
    args = {"pipeline_parallel_size": stages, "distributed_executor_backend": "mp"}
    return engine_config(folder, hf_overrides=overrides, max_model_len=256, **args)


@given(st.lists(st.sets(st.integers(0, 7), min_size=2, max_size=2).map(sorted), min_size=1))
def test_a_boundary_cuts_the_visits_in_two(slices):
    plan = Plan.parse({"slices": slices[:8]}, 7)
    for layer in range(1, 7):
        halves = plan.within(range(layer)).visits + plan.within(range(layer, 7)).visits
        assert (layer in plan.boundaries) == (halves == plan.visits)


@pytest.mark.parametrize(
    ("slices", "stages", "problem", "split"),
    [
        ([[0, 4], [1, 6]], 2, "split layers 2 and 3, .* stage", "4,2"),
        ([[0, 6], [2, 6]], 2, "split layers 2 and 3, .* stage", "2,4"),
        ([[0, 4], [1, 6]], 4, "needs in one stage", "1,3,1,1"),
        ([[0, 2], [1, 3]], 2, "a stage with no layer to run", "1,5"),
    ],
)
def test_a_refusal_names_a_split_that_works(slices, stages, problem, split, llama, monkeypatch):
    with pytest.raises(ValueError, match=rf"{problem}\. Set {PARTITION}={split}\."):
        staged_config(llama, stages, loop_settings={"slices": slices})
    monkeypatch.setenv(PARTITION, split)
    staged_config(llama, stages, loop_settings={"slices": slices})


@pytest.mark.parametrize(("slices", "stages"), [([[0, 6], [0, 6]], 2), ([[0, 6], [1, 6]], 3)])
def test_a_loop_may_leave_no_split(slices, stages, llama):
    with pytest.raises(ValueError, match=f"do not give {stages} stages. Use --tensor-parallel"):
        staged_config(llama, stages, loop_settings={"slices": slices})


@pytest.mark.parametrize(
    ("case", "reason"), [("ouro", "do not give 2 stages"), ("huginn", "does not split Huginn")]
)
def test_a_published_loop_that_has_no_stages(case, reason, tmp_path):
    family_goldens.write_case(case, tmp_path)
    with pytest.raises(ValueError, match=reason):
        staged_config(tmp_path, 2)


@pytest.mark.parametrize(("rank", "visits"), [(0, 5), (1, 3)])
def test_only_the_last_stage_runs_to_the_end_of_its_list(rank, visits, tmp_path):
    """That is how Flint's decoder tells the last stage."""
    families.write_model("qwen3", tmp_path)
    config = engine_config(tmp_path, hf_overrides={"loop_settings": TWO_LOOPS})
    place = {"ranks": [0, 1], "rank": rank, "rank_in_group": rank, "world_size": 2}
    with single_rank(config), mock.patch.multiple(get_pp_group(), **place):
        decoder = initialize_model(config).model
    assert decoder.end_layer == visits
    assert (decoder.end_layer == len(decoder.layers)) == (rank == 1)


@pytest.mark.engine
@pytest.mark.cpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "args"), [("llama", {}), ("qwen2", {"model_impl": "transformers"})]
)
def test_two_stages_match_one_and_transformers(family, args, tmp_path):
    model, requests = families.write_model(family, tmp_path), unequal_prompts(150, 37)
    args = args | CHUNKS_OF_64 | {"hf_overrides": {"loop_settings": TWO_LOOPS}, "dtype": "float32"}
    two = run_engine(tmp_path, requests, **TWO_STAGES, **args)
    assert_match(two.answers, run_engine(tmp_path, requests, **args).answers, FP32_LIMIT)
    expected = oracle.answer(oracle.copy_out(model, TWO_LOOPS), requests)
    assert_match(two.answers, expected, FP32_LIMIT)


def test_sensenovas_routed_layers_stay_in_one_stage(tmp_path):
    goldens.write_case("release", tmp_path)
    loop = {"start": 0, "end": 2, "eval_count": 2}  # layers 2 to 5 have routers
    with pytest.raises(ValueError, match=f"split layers 3 and 4, .* {PARTITION}=2,6"):
        staged_config(tmp_path, 2, loop_settings=loop)


@pytest.mark.engine
@pytest.mark.cpu
@pytest.mark.full
def test_sensenova_in_two_stages(tmp_path):
    """The first stage ends with the loop, where the streams collapse."""
    goldens.write_case("release", tmp_path)
    requests, split = unequal_prompts(150, 37), {PARTITION: "6,2"}
    two = run_engine(tmp_path, requests, environment=split, **TWO_STAGES, **CHUNKS_OF_64)
    assert_match(two.answers, oracle.answer(oracle.sensenova(tmp_path), requests))
