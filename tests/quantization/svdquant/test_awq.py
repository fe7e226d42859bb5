"""Ordinary AWQ on the plugin's kernels."""

from dataclasses import replace

import pytest
import torch
from vllm.config import get_current_vllm_config

from tests.support import published
from tests.support import quantize as q
from tests.support.configs import load_model
from vllm_loop_plugin.base import compat
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.w4.svdquant import reference
from vllm_loop_plugin.quantization.backends import KernelContext, current_context
from vllm_loop_plugin.quantization.svdquant import awq


def test_a_checkpoints_tensors_are_read_exactly():
    tensors, values = q.awq(torch.randn(24, 384))
    weight = awq.read_awq(tensors["qweight"], tensors["qzeros"], tensors["scales"].float())
    assert torch.equal(reference.linear(torch.eye(384), weight).T, values)


@pytest.mark.parametrize(
    "change",
    [
        {"card": Card(75)},
        {"card": Card(0)},
        {"kernels": "reference"},
        {"linear_backend": "marlin"},
        {"batch_invariant": True},
    ],
    ids=str,
)
def test_old_cards_and_other_settings_keep_vllms_kernels(change):
    hopper = KernelContext(card=Card(90))
    changed = replace(hopper, **change)
    assert hopper.why_not_plugin_kernels("auto") is None
    assert changed.why_not_plugin_kernels(changed.linear_backend)


@pytest.mark.parametrize("reason", [None, "a back end by scheme", "direct reloading"])
def test_what_keeps_a_models_layers_on_vllms_kernels(reason, tmp_path, monkeypatch):
    def on_hopper(scheme, dtype):
        if reason == "a back end by scheme":  # set late, since a CPU has no Marlin to build with
            kernels = get_current_vllm_config().kernel_config
            kernels.linear_backend_per_quant = {"mixed_precision": "marlin"}
        return replace(current_context(scheme, dtype), card=Card(90))

    monkeypatch.setattr(awq, "current_context", on_hopper)
    monkeypatch.setattr(awq, "platform_card", lambda: Card(90))
    monkeypatch.setattr(awq, "compile_kernels", lambda *args, **kwargs: None)
    monkeypatch.setattr(compat, "asks_for_direct_reload", lambda _: reason == "direct reloading")
    published.awq(tmp_path)
    method = load_model(tmp_path).language_model.model.layers[2].mlp.down_proj.quant_method
    assert isinstance(method, awq.AwqLinearMethod) == (reason is None)


def fail_to_compile(*args, **kwargs):
    raise RuntimeError("no NVRTC")


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [True, False])
def test_a_fused_layer_at_each_kernels_token_count(compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(KernelContext, "why_not_plugin_kernels", lambda *_: None)
    if not compiles:
        monkeypatch.setattr(awq, "compile_kernels", fail_to_compile)
    twin, mlp = published.awq(tmp_path), f"{published.LAYERS}.2.mlp"
    weight = torch.cat([twin[f"{mlp}.{part}_proj.weight"] for part in ("gate", "up")]).cuda()
    layer = load_model(tmp_path).language_model.model.layers[2].mlp.gate_up_proj
    assert hasattr(layer, "qzeros") != compiles
    for tokens in (1, 20, 300, 2000):
        x = torch.randn(tokens, weight.shape[1], device="cuda").bfloat16()
        expected = x.float() @ weight.float().T
        assert (layer.quant_method.apply(layer, x) - expected).norm() < 0.01 * expected.norm()
