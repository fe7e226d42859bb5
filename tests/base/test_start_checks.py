"""Each check of the start, against the change in vLLM that it is there to catch."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from typing_extensions import override
from vllm import ModelRegistry
from vllm.config import ModelConfig, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from tests.support import DEVICE, damage, families, goldens, paths
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model, single_rank
from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import BrokenContractError, find_lost_override
from vllm_loop_plugin.base.tuned_paths import TunedPaths
from vllm_loop_plugin.loop import visits
from vllm_loop_plugin.loop.decoder import LayerList
from vllm_loop_plugin.loop.plan import Plan

LOOP = {"loop_settings": {"start": 1, "end": 3, "eval_count": 2}}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    families.write_model("qwen3", folder, num_hidden_layers=4)
    return folder


def first_pass(folder, change=lambda decoder: None):
    config = engine_config(folder, hf_overrides=LOOP)
    with single_rank(config):
        model = get_model(vllm_config=config)
        change(model.model)
        with set_forward_context(None, config):
            model(*torch.arange(3, device=DEVICE).expand(2, -1))
    return model


def test_a_pass_that_follows_the_plan_is_checked_only_once(qwen3):
    model = first_pass(qwen3)
    assert not model._forward_hooks
    assert not model._forward_pre_hooks


def stops_at_the_stored_count(decoder):
    decoder.end_layer = 4


def runs_repeats_last(decoder):
    decoder.layers._modules = dict(sorted(decoder.layers._modules.items()))


def keeps_the_name_elsewhere(decoder):
    decoder.layers[3].self_attn.attn.layer_name = decoder.layers[1].self_attn.attn.layer_name


@pytest.mark.parametrize(
    ("change", "order"),
    [
        (stops_at_the_stored_count, "0, 1, 2, 3"),
        (runs_repeats_last, "0, 1, 2, 5, 3, 4"),
        (keeps_the_name_elsewhere, "0, 1, 2, 1, 4, 5"),
    ],
)
def test_a_pass_that_leaves_the_plan_is_refused(change, order, qwen3):
    with pytest.raises(BrokenContractError, match=rf"has 6 visits.* of visits \[{order}\]"):
        first_pass(qwen3, change)


@pytest.mark.parametrize("fault", ["no cache name of its own", "back end of .* is tied to it"])
def test_a_repeat_that_would_share_a_cache_is_refused(fault, qwen3):
    config = engine_config(qwen3)
    with single_rank(config):
        decoder = get_model(vllm_config=config).model
    holder, registry = (
        decoder.layers[1].self_attn.attn,
        config.compilation_config.static_forward_context,
    )
    if "name" in fault:
        registry["attention_without_a_number"] = registry.pop(holder.layer_name)
    else:
        holder.impl.serves = holder.layer_name
    plan = Plan.parse(LOOP["loop_settings"], 4)
    with pytest.raises(BrokenContractError, match=fault):
        visits.apply_plan(LayerList(decoder), plan, config.compilation_config)


def test_a_repeat_follows_new_cache_scales(qwen3):
    model = load_model(qwen3, hf_overrides=LOOP)
    model.model.layers[1].self_attn.attn._k_scale_float = 0.25  # as a layerwise reload does
    model.process_weights_after_loading()
    scales = [visit.self_attn.attn._k_scale_float for visit in model.model.layers]
    assert scales == [1, 0.25, 1, 0.25, 1, 1]


@pytest.fixture
def patch_never_fires(qwen3, monkeypatch):
    engine_config(qwen3)  # vLLM loads its plugins once
    monkeypatch.setattr(
        ModelConfig, "get_model_arch_config", ModelConfig.get_model_arch_config.unpatched
    )


def test_a_loop_is_refused_if_the_config_patch_never_fires(qwen3, patch_never_fires):
    assert engine_config(qwen3).model_config.architecture == "Qwen3ForCausalLM"
    with pytest.raises(BrokenContractError, match="resolved it to Qwen3ForCausalLM"):
        engine_config(qwen3, hf_overrides=LOOP)


def test_minicpm3_says_so_if_the_config_patch_never_fires(tmp_path, patch_never_fires, warnings):
    families.write_model("minicpm3", tmp_path, num_hidden_layers=1)
    engine_config(tmp_path)
    assert "Tuned path off: latent cache, because vLLM resolved it to MiniCPM3" in warnings.text


def test_a_loop_is_refused_if_its_config_hook_never_runs(qwen3, monkeypatch):
    engine_config(qwen3)
    stock = VllmConfig.try_verify_and_update_config.unpatched
    monkeypatch.setattr(VllmConfig, "try_verify_and_update_config", stock)
    with pytest.raises(BrokenContractError, match="did not run the plugin's checks"):
        load_model(qwen3, hf_overrides=LOOP)


def test_a_loop_is_refused_if_vllm_resolves_its_class_in_another_way(qwen3, tmp_path, monkeypatch):
    engine_config(qwen3)
    models = type(ModelRegistry)
    monkeypatch.setattr(models, "resolve_model_cls", models.resolve_model_cls.unpatched)
    with pytest.raises(BrokenContractError, match="without the plugin's loop"):
        # vLLM remembers the class of each folder.
        engine_config(shutil.copytree(qwen3, tmp_path / "copy"), hf_overrides=LOOP)


def test_a_family_that_moved_to_the_transformers_backend_is_refused(qwen3, monkeypatch):
    from vllm.model_executor.models.transformers import TransformersForCausalLM

    from vllm_loop_plugin.loop import classes as looped

    engine_config(qwen3)  # registers the plugin
    monkeypatch.setattr(compat, "native_model_class", lambda _: TransformersForCausalLM)
    with pytest.raises(BrokenContractError, match="no longer has a LlamaForCausalLM"):
        looped.__getattr__.__wrapped__("OuroForCausalLM")


def test_a_step_of_the_stock_layer_that_routers_would_skip_is_refused(tmp_path):
    goldens.write_case("release", tmp_path)
    q.update_config(
        tmp_path, text_config=q.read_config(tmp_path)["text_config"] | {"layer_scale": True}
    )
    with pytest.raises(BrokenContractError, match="has attn_layer_scale, which routers skip"):
        load_model(tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    ("stock_method", "fault"),
    [
        (lambda self, q, k: None, None),
        (lambda self, query, key: None, None),
        (lambda self, k, q: None, "whose arguments vLLM has changed"),
        (lambda self, q, k, v=None: None, "whose arguments vLLM has changed"),
        (lambda self, q, k, *, scale: None, "whose arguments vLLM has changed"),
        (lambda self, q: None, "whose arguments vLLM has changed"),
        (None, "which vLLM no longer has"),
    ],
)
def test_an_override_is_lost_when_vllm_changes_its_method(stock_method, fault):
    stock = type("Stock", (), {"attend": stock_method} if stock_method else {})
    members = {"attend": override(lambda self, q, k: None), "__module__": "vllm_loop_plugin.ours"}
    found = find_lost_override(type("Ours", (stock,), members))
    assert found == (fault and f"Ours overrides `attend`, {fault}")


def test_minicpm3_falls_back_if_vllm_renames_a_method_of_mla(tmp_path, monkeypatch, warnings):
    families.write_model("minicpm3", tmp_path, num_hidden_layers=1)
    monkeypatch.delattr("vllm.model_executor.layers.attention.MLAAttention.forward_impl")
    assert not load_model(tmp_path).model.layers[0].self_attn.is_latent
    assert "`forward_impl`" in paths.logged(warnings.text).off["latent cache"]


@pytest.mark.parametrize(
    ("k_pe", "options", "fault"),
    [
        (torch.zeros(2), {}, "no longer passes `k_pe` on untouched"),
        (torch.arange(2), {"output_scale": 2.0, "unused": None}, "passes `output_scale`"),
    ],
)
def test_latent_attention_refuses_what_it_would_misread(k_pe, options, fault):
    from vllm_loop_plugin.minicpm3.latent import LatentAttention

    queries = torch.zeros(2, 1, 96)
    with pytest.raises(BrokenContractError, match=fault):
        LatentAttention.forward_impl(None, queries, None, k_pe, None, None, None, **options)


def test_codes_in_another_order_are_refused():
    from vllm_loop_plugin.speech.utterance import codebook_offsets, frames_of

    speech = SimpleNamespace(num_codebooks=4, codec_tokens={"eos": 9})
    ids = (codebook_offsets(4) + np.array([5, 6, 7, 8])).tolist()

    def frames(ids):
        return frames_of(SimpleNamespace(logprobs=SimpleNamespace(token_ids=ids)), speech).tolist()

    assert frames(ids) == [[5, 6, 7, 8]]
    for wrong in (ids[::-1], [5, 6, 7, 8]):  # sorted, or from vLLM's own sampler
        with pytest.raises(BrokenContractError, match="in another order"):
            frames(wrong)


def test_the_line_does_not_wait_for_a_tower_that_is_skipped(tmp_path, warnings):
    families.write_model("qwen3_5", tmp_path)
    rules = {"in_proj_[ab]": None, r"_proj|visual.*attn\.": q.nvfp4("modelopt")}
    q.quantize_folder(
        tmp_path, rules, q.modelopt_config(ignore=["lm_head", "*in_proj_[ab]", "*linear_fc*"])
    )
    load_model(tmp_path, quantization="loop_fp4", language_model_only=True)
    assert paths.considered(warnings.text) == {"NVFP4 linear kernels"}


def test_a_path_that_is_off_in_some_layers_is_not_simply_listed_as_on(warnings):
    chosen = TunedPaths()
    for path, why_not in [("kernels", None), ("routers", None), ("kernels", "one layer is odd")]:
        chosen.choose(path, why_not)
    chosen.log()
    assert paths.logged(warnings.text).on == {"kernels (some layers)", "routers"}


def test_a_method_is_refused_if_vllm_changes_a_hook_of_its_config(tmp_path, monkeypatch):
    damage.write("loop_fp4", tmp_path)
    config_class = "vllm.model_executor.layers.quantization.base_config.QuantizationConfig"
    monkeypatch.delattr(f"{config_class}.apply_vllm_mapper")
    with pytest.raises(ValueError, match="overrides `apply_vllm_mapper`, which vLLM no longer"):
        engine_config(tmp_path, quantization="loop_fp4")
