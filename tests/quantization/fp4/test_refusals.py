"""FP4 checkpoints and configs that stop the load."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.quantization.fp4.test_layers import LOOP_FP4, config_for, write
from tests.support import oracle
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model
from vllm_loop_plugin.quantization.fp4.producers.modelopt import matches

K_PROJ, DOWN = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"
NAN_SCALES = torch.full((128, 16), torch.nan).to(q.E4M3)


@pytest.mark.parametrize(
    ("dialect", "name", "tensor", "problem"),
    [
        ("modelopt", f"{K_PROJ}.weight_scale", None, "lacks"),
        ("modelopt", f"{K_PROJ}.weight_scale_2", None, "lacks"),
        ("modelopt", f"{K_PROJ}.bias", None, "lacks"),
        ("modelopt", f"{K_PROJ}.input_scale", torch.tensor(torch.nan), "holds NaN"),
        ("compressed", f"{DOWN}.weight_global_scale", None, "lacks"),
        ("compressed", f"{DOWN}.weight_packed", None, "lacks"),
        ("modelopt", f"{K_PROJ}.weight", torch.zeros(128, 256).bfloat16(), "needs torch.uint8"),
        ("modelopt", f"{K_PROJ}.weight", torch.zeros(256, 128).byte(), "of shape [128, 128]"),
        ("modelopt", f"{DOWN}.weight_scale", torch.zeros(256, 32), "is torch.float32"),
        ("modelopt", f"{K_PROJ}.weight_scale", NAN_SCALES, "holds NaN"),
        ("modelopt", f"{K_PROJ}.weight_scale_2", torch.tensor(torch.nan), "is nan"),
        ("modelopt", f"{K_PROJ}.weight_scale_2", torch.ones(3), "of shape [3]"),
        ("compressed", f"{DOWN}.weight_global_scale", torch.zeros(1), "is 0.0"),
        ("mxfp4", f"{DOWN}.weight_scale", torch.full((256, 16), 255).byte(), "holds NaN"),
        ("modelopt", f"{DOWN}.pre_quant_scale", torch.ones(512), "NVFP4_AWQ"),
        ("modelopt", f"{K_PROJ}.svdquant_lora_a", torch.ones(32, 256), "SVDQuant"),
    ],
)
def test_a_bad_tensor_is_named(dialect, name, tensor, problem, tmp_path):
    if dialect == "mxfp4":
        write(tmp_path, {"_proj": q.mxfp4}, q.compressed_config(q.compressed_group(dialect)))
    else:
        write(tmp_path, {"_proj": q.nvfp4(dialect)}, config_for(dialect))
    tensors = oracle.read_tensors(tmp_path) | {name: tensor}
    q.replace_tensors(tmp_path, {name: t for name, t in tensors.items() if t is not None})
    with pytest.raises(ValueError, match=re.escape(problem)) as raised:
        load_model(tmp_path, **LOOP_FP4)
    assert name in str(raised.value)


@pytest.mark.parametrize(
    "config",
    [
        config_for("modelopt", ignore=["lm_head", "*.k_proj"]),
        config_for("compressed", ignore=["lm_head", K_PROJ]),
        q.modelopt_config("MIXED_PRECISION", quantized_layers={K_PROJ: {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_config_that_splits_a_fused_layer(config, tmp_path):
    write(tmp_path, {}, config)
    with pytest.raises(
        ValueError, match=r"splits model\.layers\.0\.self_attn\.qkv_proj.*k_proj is"
    ):
        load_model(tmp_path, **LOOP_FP4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "no FP4 layer .* it is not quantized"),
        ({"quant_method": "fp8"}, "no FP4 layer .* it is fp8"),
        (q.modelopt_config("FP8"), "no FP4 layer .* it is FP8"),
        (q.compressed_config(q.compressed_group("int8")), "no FP4 layer"),
        (q.modelopt_config("NVFP4_AWQ"), "does not support quant_algo NVFP4_AWQ"),
        (q.modelopt_config("NVFP4_SVD"), "does not support quant_algo NVFP4_SVD"),
        (q.modelopt_config(weight_scale_encoding="csf"), "does not support weight_scale_encoding"),
        (q.modelopt_config(group_size=32), "group_size 32"),
        (q.modelopt_config() | {"ignore": "lm_head"}, "ignore is 'lm_head'. Set it to a list"),
        (config_for("compressed", ignore=["re:*lm_head"]), "Correct the regular expression"),
        (q.modelopt_config("MIXED_PRECISION"), "quantized_layers is None"),
        (config_for("compressed", transform_config={"config_groups": {}}), "transform_config"),
        (config_for("compressed", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (
            q.compressed_config(q.compressed_group("nvfp4") | {"weight": {}}),
            r"config_groups\.\w+ has the unknown key 'weight'.* mean 'weights'.* upgrade vLLM",
        ),
        (config_for("compressed", config_groups={"NVFP5": ["Linear"]}), "no such preset"),
        (q.modelopt_config("MXFP8", moe_quant_algo="NVFP4"), "no FP4 layer .* it is MXFP8"),
        ({"quant_method": "quark"}, "no FP4 layer .* it is quark"),
    ],
)
def test_a_config_that_is_refused(config, message, tmp_path):
    write(tmp_path, {}, config)
    with pytest.raises(ValueError, match=message):
        engine_config(tmp_path, **LOOP_FP4)


@pytest.mark.parametrize(
    ("rules", "config", "message"),
    [
        ({"[qkv]_proj": None}, config_for("compressed"), r"lacks .*\.q_proj\.weight_scale"),
        ({}, config_for("compressed", ignore=["re:.*attn"]), r"has .*\.q_proj\.weight_scale"),
        (
            {"o_proj": None},
            q.compressed_config(
                q.compressed_group("nvfp4"), q.compressed_group("int8", ["re:.*o_proj"])
            ),
            r"lacks .*\.o_proj\.weight_scale",
        ),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(rules, config, message, tmp_path):
    write(tmp_path, rules | {"_proj": q.nvfp4("compressed")}, config)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, **LOOP_FP4)


def test_an_exclusion_by_part_of_a_word_is_explained(tmp_path):
    """vLLM's own ModelOpt method matches substrings, so there `down` excludes `down_proj`."""
    rules = {"down_proj": None, "_proj": q.nvfp4("modelopt")}
    write(tmp_path, rules, q.modelopt_config(ignore=["lm_head", "down"]))
    with pytest.raises(ValueError, match=r"down_proj\.weight_scale.* only whole parts of a name"):
        load_model(tmp_path, **LOOP_FP4)


def test_marlin_is_refused(tmp_path):
    write(tmp_path, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    with pytest.raises(ValueError, match="--linear-backend is marlin"):
        load_model(tmp_path, linear_backend="marlin", **LOOP_FP4)


@given(
    excluded=st.integers(0, 130),
    layer=st.integers(0, 130),
    spelling=st.sampled_from(["layers.{}", "model.layers.{}.", "*.{}.mlp*", "model.layers.{}.*"]),
)
def test_an_exclusion_names_one_layer_however_it_is_spelt(excluded, layer, spelling):
    for index in (layer, excluded, excluded * 10, int(f"1{excluded}")):
        name = f"model.layers.{index}.mlp.up_proj"
        assert matches(name, spelling.format(excluded)) == (index == excluded)
