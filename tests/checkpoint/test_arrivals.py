"""No model of ours starts with a tensor missing, whatever its class and its files."""

import re

import pytest
import transformers

from tests.support import damage, families, oracle
from tests.support import quantize as q
from tests.support.configs import load_model

both_formats = pytest.mark.parametrize("file_format", ["safetensors", "bin"])


def assert_refused(folder, tensors, name, file_format, **flags):
    damage.store({k: t for k, t in tensors.items() if k != name}, folder, file_format)
    with pytest.raises(ValueError, match=f"lacks .*{re.escape(name.split('.', 3)[-1])}") as refusal:
        load_model(folder, **flags)
    return str(refusal.value)


@both_formats
@pytest.mark.parametrize("method", ["loop_fp4", "nunchaku"])
def test_a_stock_class_on_our_method_needs_each_tensor(method, file_format, tmp_path):
    tensors = damage.write(method, tmp_path, attention_bias=True)
    damage.store(tensors, tmp_path, file_format)
    load_model(tmp_path, **damage.FLAGS[method])
    layer = "model.layers.1"
    for name in (
        "model.embed_tokens.weight",
        "lm_head.weight",
        "model.norm.weight",
        f"{layer}.post_attention_layernorm.weight",
        f"{layer}.self_attn.k_proj.weight",
        f"{layer}.self_attn.v_proj.bias",
        f"{layer}.self_attn.o_proj.weight",
    ):
        message = assert_refused(tmp_path, tensors, name, file_format, **damage.FLAGS[method])
        assert f"lacks {name}. " in message
        assert "--language-model-only" not in message


def test_one_projection_of_one_dense_expert(tmp_path):
    damage.write("looped", tmp_path, "qwen3_moe")
    config = q.modelopt_config(ignore=["lm_head", "*mlp*"])
    q.quantize_folder(tmp_path, {"attn.*_proj": q.nvfp4("modelopt")}, config)
    tensors = oracle.read_tensors(tmp_path)
    load_model(tmp_path, quantization="loop_fp4")
    for projection, stack in (("gate", "w13"), ("up", "w13"), ("down", "w2")):
        name = f"model.layers.1.mlp.experts.2.{projection}_proj.weight"
        damage.store({k: t for k, t in tensors.items() if k != name}, tmp_path, "safetensors")
        with pytest.raises(ValueError, match=rf"lacks model\.layers\.1\.mlp\.experts.*{stack}"):
            load_model(tmp_path, quantization="loop_fp4")


def test_the_bias_that_a_router_carries(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = transformers.Glm4MoeConfig(**families.SIZES | experts | {"num_hidden_layers": 2})
    transformers.Glm4MoeForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    formats = q.modelopt_config(ignore=["lm_head", "*mlp*"])
    q.quantize_folder(tmp_path, {"attn.*_proj": q.nvfp4("modelopt")}, formats)
    flags = {"quantization": "loop_fp4", "skip_tokenizer_init": True}
    load_model(tmp_path, **flags)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert_refused(tmp_path, oracle.read_tensors(tmp_path), name, "safetensors", **flags)


@both_formats
def test_a_part_of_a_fused_layer_in_a_tower_that_vllm_renames(file_format, tmp_path):
    tensors = damage.write("looped", tmp_path, "gemma3")
    name = "vision_tower.vision_model.encoder.layers.0.self_attn.k_proj.weight"
    assert_refused(tmp_path, tensors, name, file_format, **damage.FLAGS["looped"])


@pytest.mark.parametrize(("kind", "file_format"), [("looped", "bin"), ("loop_fp4", "safetensors")])
def test_an_absent_tower_names_the_flag_that_works(kind, file_format, tmp_path):
    tensors = damage.write(kind, tmp_path, "qwen3_5")
    damage.store({k: t for k, t in tensors.items() if "visual" not in k}, tmp_path, file_format)
    with pytest.raises(ValueError, match=r"lacks model\.visual\..*pass --language-model-only"):
        load_model(tmp_path, **damage.FLAGS[kind])
    load_model(tmp_path, language_model_only=True, **damage.FLAGS[kind])


def test_a_later_update_may_bring_only_some_tensors(tmp_path):
    tensors = damage.write("loop_fp4", tmp_path)
    model, name = load_model(tmp_path, quantization="loop_fp4"), "model.norm.weight"
    model.load_weights([(name, 2 * tensors[name])])
    assert model.model.norm.weight.cpu().equal(2 * tensors[name])


@pytest.mark.parametrize("lost", ["layers.1.layer_scalar", "layer_scalar"])
def test_a_weight_that_vllm_keeps_as_a_buffer(lost, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size_per_layer_input": 0, "global_head_dim": 64}
    config = transformers.Gemma4TextConfig(**families.SIZES | sizes)
    transformers.Gemma4ForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    formats = q.modelopt_config(ignore=["lm_head", "*attn*"])
    q.quantize_folder(tmp_path, {"mlp.*_proj": q.nvfp4("modelopt")}, formats)
    flags = {"quantization": "loop_fp4", "skip_tokenizer_init": True}
    load_model(tmp_path, **flags)
    kept = {k: t for k, t in oracle.read_tensors(tmp_path).items() if not k.endswith(lost)}
    damage.store(kept, tmp_path, "safetensors")
    with pytest.raises(ValueError, match=rf"lacks model\..*{lost}"):
        load_model(tmp_path, **flags)
