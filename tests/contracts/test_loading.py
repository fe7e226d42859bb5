"""The checks of a load, on the Transformers backend, where this vLLM runs Llama."""

import re

import pytest
import torch
from vllm.config import ModelConfig

from tests.checkpoint.test_tied_head import EMBEDDING, HEAD
from tests.contracts.models import build, loaded, serve_config
from tests.contracts.test_defaults import reload_weights, snapshot
from tests.loop.test_right_by_default import PLAN, figures
from tests.loop.test_skipping import ENDS_ONLY, assert_freed
from tests.support import damage, families, omni
from tests.support import quantize as q

# A pickle on the Hub gives none before it is loaded.
NAMES = "vllm_loop_plugin.checkpoint.reader.Checkpoint.headers"


def tables_of(folder):
    with loaded(serve_config(folder, "nvfp4-llama")) as model:
        assert type(model).__name__.startswith("Transformers")
        return model.model.embed_tokens.weight, model.lm_head.weight


@pytest.mark.parametrize("part", ["self_attn.k_proj", "post_attention_layernorm"])
def test_a_missing_tensor_is_named(part, tmp_path):
    tensors = damage.write("loop_fp4", tmp_path)
    del tensors[f"model.layers.1.{part}.weight"]
    damage.store(tensors, tmp_path, "bin")
    with pytest.raises(ValueError, match=f"lacks model.layers.1.{part}.weight"):
        tables_of(tmp_path)


@pytest.mark.parametrize("has_names", [True, False])
def test_the_tensors_decide_a_tie(has_names, tmp_path, monkeypatch):
    if not has_names:
        monkeypatch.setattr(NAMES, lambda *_: {})
    rest = damage.write("loop_fp4", tmp_path, tie_word_embeddings=True)
    table = rest.pop(EMBEDDING)
    for tables in ({EMBEDDING: table, HEAD: table.flip(0)}, {HEAD: table}, {EMBEDDING: table}):
        damage.store(rest | tables, tmp_path, "bin")
        embedding, head = tables_of(tmp_path)
        assert embedding.equal(table)
        assert head.equal(tables.get(HEAD, table))


@pytest.mark.parametrize("family", ["llama", "olmoe", "qwen3_moe"])
def test_skipped_layers_are_freed(family, tmp_path):
    families.write_model(family, tmp_path)
    config = serve_config(tmp_path, "stock-qwen3", hf_overrides=ENDS_ONLY)
    assert_freed(lambda: build(config))


def test_utilisation_counts_visits(tmp_path):
    families.write_model("qwen3", tmp_path)
    plain, looped = (figures(tmp_path, hf_overrides=o)[0] for o in ({}, {"loop_settings": PLAN}))
    assert looped["attn.qkv_proj"] == plain["attn.qkv_proj"] * 9 / 6


def test_model_impl_vllm_is_what_stops_an_architecture_that_nobody_registered(tmp_path):
    families.write_model("llama", tmp_path)
    unknown = {"architectures": ["UnregisteredForCausalLM"]}
    assert ModelConfig(str(tmp_path), hf_overrides=unknown).using_transformers_backend()
    with pytest.raises(ValueError, match="not supported"):
        ModelConfig(str(tmp_path), hf_overrides=unknown, model_impl="vllm")


@pytest.mark.parametrize("part", ["thinker", "talker"])
def test_the_talker_takes_the_exact_method(part, tmp_path):
    omni.write_checkpoint(tmp_path)
    layers = rf"{part}\.model\.layers\.\d+\.self_attn\.[qkvo]_proj"
    config = q.compressed_config(q.compressed_group("nvfp4", [f"re:{layers}"]))
    q.quantize_folder(tmp_path, {layers: q.nvfp4("compressed")}, config)
    with loaded(serve_config(tmp_path, "talker")) as model:
        method = model.talker.model.layers[0].self_attn.qkv_proj.quant_method
        assert (type(method).__name__ == "Fp4LinearMethod") == (part == "talker")


@pytest.mark.parametrize("stored", ["the head", "two tables"])
@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("kind", ["looped", "nunchaku"])
def test_a_tied_checkpoint_reloads(kind, has_names, stored, tmp_path, monkeypatch):
    """A dense model directly, and a repacked one layer by layer."""
    if not has_names:
        monkeypatch.setattr(NAMES, lambda *_: {})
    rest = damage.write(kind, tmp_path, "qwen3", tie_word_embeddings=True)
    table = rest.pop(EMBEDDING)
    tables = {HEAD: table} if stored == "the head" else {EMBEDDING: table, HEAD: table.flip(0)}
    damage.store(rest | tables, tmp_path, "bin")
    config = serve_config(tmp_path, "stock-qwen3", **damage.FLAGS[kind])
    with loaded(config) as model:
        before = snapshot(model)
        for parameter in model.parameters():
            parameter.untyped_storage().fill_(0)
        reload_weights(config, model, None, None, is_checkpoint_format=True)
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", families.MODELS)
def test_a_scale_finds_what_each_family_adds_to_its_residual(family, config_of):
    plan = {"slices": [[0, 6], [1, 2, 0.5]]}
    model = build(config_of(f"looped-{family}", hf_overrides={"loop_settings": plan}))
    stored, visit = (model.layer_list.layers[index] for index in (1, 6))
    scaled = [name for name in visit._modules if name in vars(visit)]
    if family == "minicpm3":
        assert visit.update_scale == stored.update_scale / 2
    elif family.startswith(("gemma", "olmo2", "olmo3", "glm4")):
        assert [name.startswith("post_") for name in scaled] == [True, True]
    else:
        assert len(scaled) >= 2 - (family == "nemotron_h")
        assert not any(re.search("norm|ln_", name) for name in scaled)
