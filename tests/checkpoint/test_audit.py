"""Checkpoints that do not fit their config. The load refuses each, and names the tensor."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support import families, goldens, oracle
from tests.support import quantize as q
from tests.support.configs import load_model

LAYER = "model.language_model.layers"
LOOPED = {"loop_settings": {"start": 1, "end": 4, "eval_count": 2}}


def rewrite(folder, changes):
    """`changes` maps a name to a shape, or to None to drop the tensor."""
    tensors = oracle.read_tensors(folder)
    for name, shape in changes.items():
        if shape is None:
            del tensors[name]
        else:
            tensors[name] = torch.ones(shape)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        (f"{LAYER}.2.mhc_attn.weight", None, "lacks"),
        (f"{LAYER}.5.mhc_ffn.bias", None, "lacks"),
        (f"{LAYER}.3.mhc_ffn.weight", (24, 1024), r"shape \[24, 1024\], .* needs \[8, 512\]"),
        (f"{LAYER}.6.mhc_attn.bias", (8,), "a router that mhc does not use"),
        (f"{LAYER}.3.self_attn.k_proj.weight", None, "lacks"),
        (f"{LAYER}.3.self_attn.k_proj.weight", (1024, 256), r"needs \[512, 256\]"),
        (f"{LAYER}.2.linear_attn.in_proj_z.weight", None, "lacks"),
        (f"{LAYER}.2.linear_attn.A_log", (8,), r"needs \[4\]"),
        (f"{LAYER}.0.mlp.down_proj.weight", (256, 600), r"needs \[256, 512\]"),
        (f"{LAYER}.0.mlp.up_proj.bias", (512,), "unexpected"),
        (f"{LAYER}.8.input_layernorm.weight", (256,), "unexpected"),
        ("lm_head.weight", None, "lacks"),
        ("model.visual.blocks.1.attn.proj.weight", None, "lacks"),
    ],
)
def test_sensenova_fault_names_its_tensor(name, shape, problem, tmp_path):
    rewrite(goldens.write_case("release", tmp_path), {name: shape})
    with pytest.raises(ValueError, match=problem) as raised:
        load_model(tmp_path)
    assert name.removeprefix("model.") in str(raised.value)
    assert "config.json" in str(raised.value)


def test_routers_that_an_override_switches_off(tmp_path):
    with pytest.raises(ValueError, match="a router that mhc does not use"):
        load_model(goldens.write_case("release", tmp_path), hf_overrides={"mhc": None})


def test_a_tensor_that_only_the_loader_rejects_is_named(tmp_path):
    rewrite(goldens.write_case("release", tmp_path), {f"{LAYER}.2.mhc_attn.alpha": (3,)})
    with pytest.raises(
        ValueError, match=r"layers\.2\.mhc_attn\.alpha \(shape \[3\]\) does not fit"
    ):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "name", "shape", "problem"),
    [
        ("llama", "model.layers.2.mlp.up_proj.weight", None, "lacks"),
        ("llama", "model.layers.2.self_attn.q_proj.bias", (256,), "unexpected"),
        ("llama", "lm_head.weight", None, "lacks"),
        ("qwen2", "model.layers.2.self_attn.v_proj.bias", None, "lacks"),
        ("qwen3_moe", "model.layers.2.mlp.experts.3.up_proj.weight", None, "lacks"),
        ("qwen3_moe", "model.layers.2.mlp.experts.0.down_proj.weight", (256, 192), "needs"),
    ],
)
def test_looped_fault_names_its_tensor(family, name, shape, problem, tmp_path):
    families.write_model(family, tmp_path)
    rewrite(tmp_path, {name: shape})
    with pytest.raises(ValueError, match=re.escape(name)) as raised:
        load_model(tmp_path, hf_overrides=LOOPED)
    assert problem in str(raised.value)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("mlp.down_proj.input_scale", None, "lacks"),
        ("mlp.up_proj.weight_scale", None, "lacks"),
        ("mlp.up_proj.weight_scale", torch.ones(1024, 1), r"needs \[512, 1\]"),
    ],
)
def test_quantized_fault_names_its_tensor(name, tensor, problem, tmp_path):
    def static_int8(weight):
        tensors, dense = q.int8(weight)
        return tensors | {"input_scale": torch.ones(1)}, dense

    group = q.compressed_group("int8")
    group["input_activations"] |= {"strategy": "tensor", "dynamic": False}
    families.write_model("llama", tmp_path)
    q.quantize_folder(tmp_path, {"_proj": static_int8}, q.compressed_config(group))
    tensors = oracle.read_tensors(tmp_path) | {f"model.layers.2.{name}": tensor}
    q.replace_tensors(tmp_path, {key: t for key, t in tensors.items() if t is not None})
    with pytest.raises(ValueError, match=problem) as raised:
        load_model(tmp_path, hf_overrides=LOOPED)
    assert f"model.layers.2.{name}" in str(raised.value)


def test_a_router_in_eight_bits(tmp_path):
    tensors = oracle.read_tensors(goldens.write_case("release", tmp_path))
    name = f"{LAYER}.2.mhc_attn.weight"
    q.replace_tensors(tmp_path, tensors | {name: tensors[name].to(torch.int8)})
    with pytest.raises(ValueError, match=r"mhc_attn\.weight is torch\.int8"):
        load_model(tmp_path)


def test_stacked_experts_must_all_be_there(tmp_path):
    stacked = families.write_model("qwen3_moe", tmp_path).state_dict()
    q.replace_tensors(tmp_path, stacked)
    load_model(tmp_path, hf_overrides=LOOPED)
    name = "model.layers.2.mlp.experts.down_proj"
    q.replace_tensors(tmp_path, stacked | {name: stacked[name][:3]})
    with pytest.raises(ValueError, match=r"down_proj has shape \[3, 256, 128\]"):
        load_model(tmp_path, hf_overrides=LOOPED)


def test_mistrals_own_layout_beside_transformers(tmp_path):
    from vllm.model_executor.models.mistral import MistralForCausalLM

    families.write_model("mistral", tmp_path)
    tensors = oracle.read_tensors(tmp_path)
    own = {theirs: ours for ours, theirs in MistralForCausalLM.mistral_mapping.items()}
    spelt = re.compile("|".join(map(re.escape, own)))
    consolidated = {spelt.sub(lambda word: own[word[0]], name): t for name, t in tensors.items()}
    save_file(consolidated, tmp_path / "consolidated.safetensors")
    sizes = {"dim": 256, "n_layers": 6, "head_dim": 64, "hidden_dim": 512, "vocab_size": 320}
    sizes |= {"n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6, "max_position_embeddings": 2048}
    (tmp_path / "params.json").write_text(json.dumps(sizes))
    plan = {"architectures": ["LoopedForCausalLM"], "loop_settings": {"slices": [[0, 3], [1, 4]]}}
    layers = load_model(tmp_path, hf_overrides=plan).model.layers
    assert torch.equal(
        layers[3].input_layernorm.weight.cpu(), consolidated["layers.1.attention_norm.weight"]
    )

    del consolidated["layers.2.attention.wk.weight"]
    save_file(consolidated, tmp_path / "consolidated.safetensors")
    with pytest.raises(ValueError, match=r"lacks layers\.2\.attention\.wk"):
        load_model(tmp_path, hf_overrides=plan)


def test_a_shard_that_did_not_arrive(tmp_path):
    (goldens.write_case("release", tmp_path) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises((FileNotFoundError, ValueError), match=r"00002-of-00002|checkpoint lacks"):
        load_model(tmp_path)


def test_skipped_layers_take_no_memory_and_repeats_share_theirs(tmp_path):
    families.write_model("llama", tmp_path)
    plan = {"slices": [[0, 2], [1, 2], [4, 6]]}
    layers = load_model(tmp_path, hf_overrides={"loop_settings": plan}).model.layers
    assert len(list(layers.parameters())) == 4 * len(list(layers[0].parameters()))
    assert layers[1].self_attn.qkv_proj is layers[2].self_attn.qkv_proj
    assert len({layer.self_attn.attn.layer_name for layer in layers}) == 5


def test_dummy_weights_need_only_the_config(tmp_path):
    goldens.write_case("release", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps("broken"))
    layers = load_model(tmp_path, load_format="dummy").language_model.model.layers
    assert len(layers) == 12
    assert layers[2].mhc_attn.weight.dtype == torch.float32


def test_gpt2_as_published_has_no_prefix_and_holds_its_masks(tmp_path):
    families.write_model("gpt2", tmp_path)
    tensors = {n.removeprefix("transformer."): t for n, t in oracle.read_tensors(tmp_path).items()}
    tensors |= {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8) for layer in range(6)}
    q.replace_tensors(tmp_path, tensors)
    plan = {"loop_settings": {"slices": [[0, 2], [1, 2], [4, 6]]}}
    layers = load_model(tmp_path, hf_overrides=plan).transformer.h
    assert torch.equal(layers[3].ln_1.weight.cpu(), tensors["h.4.ln_1.weight"])


def test_the_layer_of_an_mtp_draft_is_passed_over(tmp_path):
    families.write_model("deepseek_v3", tmp_path, num_nextn_predict_layers=1)
    rewrite(tmp_path, {"model.layers.6.enorm.weight": (256,)})
    load_model(tmp_path, hf_overrides=LOOPED)
    rewrite(tmp_path, {"model.layers.7.enorm.weight": (256,)})
    with pytest.raises(ValueError, match=r"layers\.7\.enorm\.weight .* is unexpected"):
        load_model(tmp_path, hf_overrides=LOOPED)


@pytest.mark.parametrize(
    ("family", "args", "name"),
    [
        ("nemotron_h", {}, "layers.2.mixer.k_proj.weight"),
        ("granitemoehybrid", {}, "layers.1.self_attn.k_proj.weight"),  # its loader renames
        ("phi3", {"model_impl": "transformers"}, "layers.2.self_attn.qkv_proj.weight"),
        ("qwen2", {"model_impl": "transformers"}, "layers.2.self_attn.v_proj.bias"),
    ],
)
def test_any_family_misses_a_tensor(family, args, name, tmp_path):
    families.write_model(family, tmp_path)
    rewrite(tmp_path, {next(n for n in oracle.read_tensors(tmp_path) if n.endswith(name)): None})
    with pytest.raises(ValueError, match=f"lacks .*{name}"):
        load_model(tmp_path, hf_overrides=LOOPED, **args)


def test_a_loader_that_indexes_the_layers_gets_the_stored_ones(tmp_path, monkeypatch):
    """As Llama 4's does."""
    from vllm.model_executor.models.llama import LlamaModel

    found = []

    def load_weights(self, weights, stock=LlamaModel.load_weights):
        found.append(self.layers[5])
        return stock(self, weights)

    families.write_model("mistral", tmp_path)
    monkeypatch.setattr(LlamaModel, "load_weights", load_weights)
    layers = load_model(tmp_path, hf_overrides=LOOPED).model.layers
    assert set(found) == {layers[-1]} != {layers[5]}
