"""Ouro, against its publisher's outputs."""

import functools

import pytest

from tests.support import family_goldens as goldens
from tests.support.configs import engine_config, load_model
from tests.support.engine import run_engine
from tests.support.requests import assert_match
from vllm_loop_plugin.loop.family import plan_of

VARIANTS = goldens.read_case("ouro")["variants"]


@pytest.fixture(scope="module")
def ouro(tmp_path_factory):
    return goldens.write_case("ouro", tmp_path_factory.mktemp("ouro"))


@pytest.mark.engine
@pytest.mark.parametrize(
    ("variant", "overrides", "passes"),
    [
        pytest.param("threshold", {}, 4, marks=pytest.mark.smoke),
        pytest.param("default", {}, 4, marks=pytest.mark.full),
        pytest.param("depth-2", {}, 2, marks=pytest.mark.full),
        pytest.param("depth-5", {}, 5, marks=pytest.mark.full),
        pytest.param(
            "depth-2",
            {"total_ut_steps": 4, "early_exit_step": 1, "early_exit_threshold": 0.5},
            2,
            marks=pytest.mark.full,
            id="exit-step",
        ),
    ],
)
def test_matches_the_publishers_code(variant, overrides, passes, ouro):
    requests, expected = goldens.requests_and_answers("ouro", variant)
    probe = functools.partial(goldens.answers_of_fused_steps, requests)
    run = run_engine(ouro, requests, probe=probe, hf_overrides=VARIANTS[variant] | overrides)
    assert_match(run.answers, expected, goldens.BF16_LIMIT)
    assert_match(run.probed, expected, goldens.BF16_LIMIT)
    assert run.num_caches == 2 * passes


def test_all_passes_share_the_weights(ouro):
    def parameters(passes):
        model = load_model(ouro, hf_overrides={"total_ut_steps": passes})
        return {name: parameter.shape for name, parameter in model.named_parameters()}

    assert parameters(5) == parameters(1)


@pytest.mark.parametrize(("step", "passes"), [(None, 4), (0, 1), (3, 4), (4, 4), (-1, 4)])
def test_an_exit_step_ends_the_plan_only_if_it_names_a_pass(step, passes, ouro):
    config = engine_config(ouro, hf_overrides={"early_exit_step": step}).model_config.hf_config
    assert plan_of(config).visits == (0, 1) * passes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"total_ut_steps": 0}, "total_ut_steps is 0. Set it to an integer from 1 to 512"),
        ({"total_ut_steps": "4"}, "total_ut_steps is '4'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"total_ut_step": 2}, "Did you mean 'total_ut_steps'"),
        ({"early_exit_threshold": "high"}, "early_exit_threshold is 'high'"),
        ({"loop_settings": {"slices": [[0, 2]]}}, "loop of its own. Set total_ut_steps"),
        ({"architectures": ["LlamaForCausalLM"]}, "would not run this ouro model with its loop"),
    ],
)
def test_invalid_overrides(overrides, message, ouro):
    with pytest.raises(ValueError, match=message):
        engine_config(ouro, hf_overrides=overrides)
