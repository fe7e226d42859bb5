"""Scaled visits, against transformers with the layers copied out and their weights scaled."""

import copy

import pytest
import torch
from vllm.config import ModelConfig

import vllm_loop_plugin
from tests.support import families, goldens, oracle
from tests.support.configs import engine_config
from tests.support.engine import CHUNKS_OF_64, TWO_RANKS, run_engine
from tests.support.requests import BF16_LIMIT, assert_match, distances, unequal_prompts
from vllm_loop_plugin.loop.scaling import CannotScaleError, LayerCall, scale_updates
from vllm_loop_plugin.tools.inspect.report import inspect_model

full, smoke = pytest.mark.full, pytest.mark.smoke
# It scales a first visit and repeats, and has an unscaled repeat of a scaled layer.
PLAN = {"slices": [[0, 2, 0.5], [2, 4], [1, 4, 0.25], [0, 1], [4, 6, 1.5]]}
UNSCALED = {"slices": [each[:2] for each in PLAN["slices"]]}
MARKS = {"llama": smoke, "gemma3_text": smoke, "qwen3_moe": ()}
MARKS |= dict.fromkeys(("qwen3_5_text", "minicpm3"), (smoke, full))  # their layers differ on a GPU


def layer_and_call(model):
    """The second layer of a model of transformers, and its arguments."""
    stack = next(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
    calls = []
    hook = stack[1].register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    model(torch.arange(9)[None], use_cache=False)
    hook.remove()
    ((args, kwargs),) = calls
    return stack[1], LayerCall(args, kwargs, args[:1])


@pytest.mark.parametrize("family", families.MODELS)
@torch.no_grad()
def test_a_scaled_layer_is_one_with_scaled_weights(family, tmp_path):
    layer, call = layer_and_call(families.write_model(family, tmp_path))
    visit, twin = copy.copy(layer), copy.deepcopy(layer)
    scale_updates(visit, call, 0.25)
    oracle.scale_weights(twin, 0.25)
    got, right, unscaled = (each(*call.args, **call.kwargs)[0] for each in (visit, twin, layer))
    torch.testing.assert_close(got, right, atol=1e-4, rtol=1e-4)
    assert not unscaled.allclose(right, atol=0.01)


class Layer(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.norm, self.mlp = formula, torch.nn.RMSNorm(8), torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.formula(self, x)


@pytest.mark.parametrize(
    "formula",
    [
        lambda self, x: self.norm(x + self.mlp(x)),
        lambda self, x: x + self.mlp(self.norm(x)).tanh(),
        lambda self, x: x + self.norm(self.mlp(self.norm(x))),
        lambda self, x: x + x @ self.mlp.weight,
    ],
    ids=["norm-after-the-sum", "not-linear", "one-norm-for-both", "no-module"],
)
def test_a_layer_that_would_be_wrong_is_refused(formula):
    x = torch.ones(3, 8)
    with pytest.raises(CannotScaleError, match="Remove the scale"):
        scale_updates(Layer(formula), LayerCall((x,), {}, [x]), 0.5)


def test_a_layer_with_a_second_path_is_refused():
    class Mlp(torch.nn.Linear):
        def forward_few(self, x):
            return self(x)

    class Hurried(Layer):
        def forward(self, x):
            return x + (self.mlp.forward_few(x) if len(x) == 1 else self.mlp(x))

    layer, x = Hurried(None), torch.ones(3, 8)
    layer.mlp = Mlp(8, 8)
    with pytest.raises(CannotScaleError, match=r"mlp\.forward_few"):
        scale_updates(layer, LayerCall((x,), {}, [x]), 0.5)


def test_sensenova_refuses_a_scale(tmp_path):
    vllm_loop_plugin.register()
    folder = goldens.write_case("release", tmp_path)
    with pytest.raises(ValueError, match=r"scale is 0\.5\. SenseNova-Loop's routers"):
        ModelConfig(str(folder), hf_overrides={"loop_settings": {"scale": 0.5}})


def test_inspect_reports_the_scales_or_the_refusal(tmp_path):
    families.write_model("opt", plain := tmp_path / "plain")
    families.write_model("opt", post_norm := tmp_path / "post-norm", do_layer_norm_before=False)
    report = inspect_model(str(plain), {"loop_settings": PLAN}, None, None)
    assert (report.scales, report.problems) == ([0.5, 1, 0.25, 1, 1.5], [])
    (problem,) = inspect_model(str(post_norm), {"loop_settings": PLAN}, None, None).problems
    assert "visits cannot be scaled" in problem


def test_each_scale_has_its_own_compile_cache(tmp_path):
    families.write_model("llama", tmp_path)
    configs = (engine_config(tmp_path, hf_overrides={"loop_settings": p}) for p in (PLAN, UNSCALED))
    assert len({config.compute_hash() for config in configs}) == 2


@pytest.mark.engine
@pytest.mark.parametrize(
    ("family", "args"),
    [
        *(pytest.param(name, {}, marks=MARKS.get(name, full), id=name) for name in families.MODELS),
        pytest.param("qwen3", {"model_impl": "transformers"}, id="backend"),
        pytest.param("qwen3", TWO_RANKS, marks=[full, pytest.mark.cpu], id="two-ranks"),
    ],
)
def test_a_scaled_plan_matches_transformers(family, args, tmp_path):
    # 0.32's own Qwen2 gives all layers the same window.
    changes = {"layer_types": None, "use_sliding_window": False} if family == "qwen2" else {}
    model, requests = families.write_model(family, tmp_path, **changes), unequal_prompts(90, 37)
    overrides = {"loop_settings": PLAN}
    run = run_engine(tmp_path, requests, hf_overrides=overrides, **CHUNKS_OF_64, **args)
    right, unscaled = (oracle.answer(oracle.copy_out(model, p), requests) for p in (PLAN, UNSCALED))
    assert_match(run.answers, right)
    assert min(distances(run.answers, unscaled).values()) > 3 * BF16_LIMIT
    assert (run.weight_bytes or 0) <= 1.001 * 2 * model.num_parameters()
