"""Which layers multiply in FP8, through vLLM's own loader, and what is refused."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from tests.quantization.fp4 import test_experts, test_layers
from tests.support import DEVICE, HAS_GPU, families, oracle, paths
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model
from tests.support.engine import answer, run_engine
from tests.support.fp8 import rounded_inputs
from tests.support.requests import assert_match, assert_no_noisier, distance, unequal_prompts
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.quantization.backends import Backend, KernelContext
from vllm_loop_plugin.quantization.fp4.activations import wants_fp8

FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
WEIGHT_ONLY = q.compressed_group("mxfp4", inputs=False)
GROUPS = {
    "W4A16": WEIGHT_ONLY,
    "W4A8": WEIGHT_ONLY | {"input_activations": FP8_INPUTS},
    "W4A4": q.compressed_group("mxfp4"),
}
HAS_FP8_ONLY = HAS_GPU and (8, 9) <= torch.cuda.get_device_capability() < (10, 0)


def setting(activations):
    return {"additional_config": {"vllm_loop_plugin": {"activations": activations}}}


def rounds(layer, weight, tokens):
    """MXFP4 weights are exact in FP8, so only the inputs can be rounded."""
    x = torch.randn(tokens, weight.shape[1], device=DEVICE, dtype=torch.bfloat16)
    y, weight = layer.quant_method.apply(layer, x), weight.to(DEVICE).double()
    is_rounded, is_exact = (
        distance(y, r @ weight.T) < 0.005 for r in (rounded_inputs(x), x.double())
    )
    assert is_rounded != is_exact
    return is_rounded


@pytest.mark.parametrize(
    ("kind", "activations", "is_rounded"),
    [
        ("W4A16", "auto", False),
        ("W4A16", "fp8", True),
        ("W4A8", "auto", HAS_FP8_ONLY),
        ("W4A4", "auto", HAS_FP8_ONLY),
        ("W4A8", "unquantized", False),
    ],
)
@pytest.mark.smoke
def test_only_large_steps_of_inner_layers_are_rounded(
    kind, activations, is_rounded, tmp_path, warnings
):
    config = q.compressed_config(GROUPS[kind], ignore=[])
    dense = test_layers.write(tmp_path, {"_proj|lm_head": q.mxfp4}, config)
    model = load_model(tmp_path, quantization="loop_fp4", **setting(activations))
    down = model.model.layers[0].mlp.down_proj, dense["model.layers.0.mlp.down_proj.weight"]
    assert [rounds(*down, tokens) for tokens in (1, 64, 600)] == [False, False, is_rounded]
    assert not rounds(model.lm_head, dense["lm_head.weight"], 600)
    assert ("FP8 products" in paths.logged(warnings.text).on) == is_rounded


@pytest.mark.smoke
@pytest.mark.parametrize("tokens", [128, 131, 700])
def test_experts_are_rounded_once_each_has_enough_tokens(tokens):
    stored, dense = test_experts.draw(test_experts.mxfp4, bias=True)
    config = q.compressed_config(WEIGHT_ONLY)
    layer = test_experts.load(config, stored, dense, has_bias=True, **setting("fp8"))
    x = torch.randn(tokens, 320, device=DEVICE).bfloat16()
    weights, chosen = torch.rand(tokens, len(dense), device=DEVICE).topk(2)

    def mix(rounded):
        total = 0
        for expert, (gate, down, up) in enumerate(dense):
            g, u = (rounded(x).float() @ weight.T + bias for weight, bias in (gate, up))
            output = rounded((silu(g) * u).bfloat16()).float() @ down[0].T + down[1]
            total += (weights * (chosen == expert)).sum(1, keepdim=True) * output
        return total

    y = layer.forward_modular(x, weights, chosen.int())
    in_fp8, exact = (distance(y, mix(rounded)) for rounded in (rounded_inputs, lambda x: x))
    nearer, farther = (in_fp8, exact) if tokens * 2 > 64 * len(dense) else (exact, in_fp8)
    assert nearer < 0.015 < farther


@pytest.mark.engine
@pytest.mark.smoke
def test_an_engine_rounds_its_prefill_and_not_its_decode(tmp_path):
    twin = families.write_model("qwen3", tmp_path, num_hidden_layers=2)
    dense = q.quantize_folder(tmp_path, {"_proj": q.mxfp4}, q.compressed_config(WEIGHT_ONLY))
    twin.load_state_dict(dense, strict=False)
    short, long = unequal_prompts(30), unequal_prompts(300)
    flags = {"quantization": "loop_fp4", **setting("fp8")}
    run = run_engine(tmp_path, long, probe=functools.partial(answer, requests=short), **flags)
    assert_match(run.probed[0], oracle.answer(twin, short), limit=0.015)
    exact = oracle.answer(twin, long)
    for name, module in twin.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x: rounded_inputs(x[0]).to(x[0].dtype))
    assert_no_noisier(run.answers, exact, noisy=oracle.answer(twin, long))
    assert distance(run.answers[0].prefill, exact[0].prefill) > 0.015


@pytest.mark.parametrize(
    ("context", "backend", "message"),
    [
        (KernelContext(Card(86)), Backend.PLUGIN, "compute capability 8.6, and FP8 needs 8.9"),
        (KernelContext(Card(90), batch_invariant=True), Backend.HUMMING, "VLLM_BATCH_INVARIANT"),
        (KernelContext(Card(90)), Backend.MARLIN, "would run on Marlin"),
    ],
)
def test_the_setting_is_refused_where_it_cannot_be_honoured(context, backend, message):
    assert not wants_fp8(context, backend, checkpoint_asks=True)
    with pytest.raises(ValueError, match=f"{message}.*Remove the setting"):
        wants_fp8(replace(context, activations="fp8"), backend, checkpoint_asks=False)


def test_the_setting_is_refused_without_fp4_layers(tmp_path):
    families.write_model("qwen3", tmp_path, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"runs unquantized.*add --quantization loop_fp4"):
        engine_config(tmp_path, **setting("fp8"))


def test_unquantized_is_refused_where_another_method_would_ignore_it(tmp_path):
    families.write_model("qwen3", tmp_path, num_hidden_layers=1)
    assert engine_config(tmp_path, **setting("unquantized")).model_config.quantization is None
    q.quantize_folder(tmp_path, {"_proj": q.mxfp4}, q.compressed_config(WEIGHT_ONLY))
    with pytest.raises(ValueError, match=r'"unquantized", which only.*with compressed-tensors'):
        engine_config(tmp_path, **setting("unquantized"))
