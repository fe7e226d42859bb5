"""Checkpoints through vLLM's own loader, each linear layer against the dense twin. No engine."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from vllm.model_executor.layers import linear as stock_linear
from vllm.model_executor.layers.linear import LinearBase

from tests.support import DEVICE, families, goldens, oracle
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model, single_rank
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.w4.fp4 import humming
from vllm_loop_plugin.quantization.backends import Backend
from vllm_loop_plugin.quantization.fp4 import linear

LOOP_FP4 = {"quantization": "loop_fp4"}
DIALECTS = pytest.mark.parametrize("dialect", ["modelopt", "compressed"])
PARTS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}


def config_for(dialect, **more):
    if dialect == "modelopt":
        return q.modelopt_config(**more)
    return q.compressed_config(q.compressed_group("nvfp4"), **more)


def write(folder, rules, config, layers=1, bias=True):
    families.write_model("qwen3", folder, num_hidden_layers=layers, attention_bias=bias)
    return q.quantize_folder(folder, rules, config)


def fp4_layers(model, dense):
    """Checks each FP4 layer against its dense weights, and returns their checkpoint names."""
    names = set()
    for path, layer in model.named_modules():
        if not isinstance(getattr(layer, "quant_method", None), linear.Fp4LinearMethod):
            continue
        path = path.replace("language_model.model.", "model.language_model.")
        parent, dot, name = path.removeprefix("language_model.").rpartition(".")
        parts = [parent + dot + part for part in PARTS.get(name, [name])]
        weight = torch.cat([dense[f"{part}.weight"] for part in parts]).to(DEVICE)
        bias = getattr(layer, "bias", None)
        for tokens in (3, 40):
            x = torch.randn(tokens, weight.shape[1], device=DEVICE, dtype=torch.bfloat16)
            expected = x.float() @ weight.T
            if isinstance(layer, LinearBase) and bias is not None:
                expected += torch.cat([dense[f"{part}.bias"] for part in parts]).to(DEVICE)
            error = layer.quant_method.apply(layer, x, bias) - expected
            rounds_inputs = layer.quant_method.backend is Backend.NATIVE
            assert error.norm() < (0.2 if rounds_inputs else 0.004) * expected.norm(), path
        names.update(parts)
    return names


def quantized_on_disk(folder):
    tensors = oracle.read_tensors(folder)
    return {name.removesuffix(".weight_scale") for name in tensors if name.endswith("weight_scale")}


def assert_loads(folder, dense, **args):
    model = load_model(folder, **(LOOP_FP4 | args))
    assert fp4_layers(model, dense) == quantized_on_disk(folder) != set()
    return model


@DIALECTS
@pytest.mark.parametrize("input_scale", [True, False])
def test_unequal_global_scales_and_a_quantized_head(dialect, input_scale, tmp_path):
    rules = {
        "k_proj|up_proj": q.nvfp4(dialect, 2.14 * 3e-4, input_scale),
        "v_proj": q.nvfp4(dialect, 1.5 * 3e-4, input_scale),
        "_proj|lm_head": q.nvfp4(dialect, 3e-4, input_scale),
    }
    assert_loads(tmp_path, write(tmp_path, rules, config_for(dialect, ignore=[])))


@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_mxfp4(scale_type, tmp_path):
    def quantizer(weight):
        tensors, dense = q.mxfp4(weight)
        return tensors | {"weight_scale": tensors["weight_scale"].view(scale_type)}, dense

    config = q.compressed_config(q.compressed_group("mxfp4"))
    assert_loads(tmp_path, write(tmp_path, {"_proj": quantizer}, config))


@pytest.mark.parametrize(
    ("dialect", "ignore", "dense_layers"),
    [
        ("modelopt", [f"*.self_attn.{x}_proj" for x in "qkv"], "[qkv]_proj"),
        ("modelopt", ["layers.3"], r"layers\.3\."),
        ("modelopt", ["model.layers.3.*", "model.layers.1.mlp*"], r"layers\.(3\.|1\.mlp)"),
        ("modelopt", ["model.layers.3.self_attn.qkv_proj", "mlp.gate"], r"s\.3\..*[qkv]_proj"),
        ("compressed", [rf"re:.*\.{x}_proj$" for x in "qkv"], "[qkv]_proj"),
        (
            "compressed",
            [r"re:model\.layers\.3\.", "model.layers.1.mlp.down_proj"],
            r"s\.(3\.|1\..*down)",
        ),
    ],
)
def test_exclusions(dialect, ignore, dense_layers, tmp_path):
    rules = {dense_layers: None, "_proj": q.nvfp4(dialect)}
    config = config_for(dialect, ignore=["lm_head", *ignore])
    assert_loads(tmp_path, write(tmp_path, rules, config, layers=31))


@DIALECTS
def test_fused_on_disk_with_one_scalar(dialect, tmp_path):
    families.write_model("qwen3", tmp_path, num_hidden_layers=1)
    tensors, mlp = oracle.read_tensors(tmp_path), "model.layers.0.mlp"
    halves = [tensors.pop(f"{mlp}.{part}.weight") for part in PARTS["gate_up_proj"]]
    q.replace_tensors(tmp_path, tensors | {f"{mlp}.gate_up_proj.weight": torch.cat(halves)})
    dense = q.quantize_folder(tmp_path, {"_proj": q.nvfp4(dialect)}, config_for(dialect))
    gate, up = dense[f"{mlp}.gate_up_proj.weight"].chunk(2)
    dense |= {f"{mlp}.gate_proj.weight": gate, f"{mlp}.up_proj.weight": up}
    assert f"{mlp}.up_proj" in fp4_layers(load_model(tmp_path, **LOOP_FP4), dense)


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"])
@pytest.mark.parametrize("in_config", [None, "no map"])
def test_hf_quant_config(algorithm, in_config, tmp_path):
    flat = in_config and q.modelopt_config(algorithm)
    dense = write(tmp_path, {"_proj": q.nvfp4("modelopt")}, flat)
    nested = {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}
    if algorithm == "MIXED_PRECISION":
        recipe = {"quant_algo": "nvfp4", "group_size": 16}
        nested["quantized_layers"] = dict.fromkeys(quantized_on_disk(tmp_path), recipe)
    content = {"producer": {"name": "modelopt"}, "quantization": nested}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))
    assert_loads(tmp_path, dense)


@DIALECTS
def test_an_fp8_caches_scales_reach_every_visit(dialect, tmp_path):
    scheme = {"type": "float", "num_bits": 8, "dynamic": False, "strategy": "tensor"}
    scheme["symmetric"] = True
    write(
        tmp_path, {"_proj": q.nvfp4(dialect)}, config_for(dialect, kv_cache_scheme=scheme), 2, False
    )
    owner = "{x}_proj.{x}_scale" if dialect == "modelopt" else "{x}_scale"
    scales = {
        f"model.layers.{layer}.self_attn.{owner.format(x=x)}": torch.tensor([value * (layer + 1)])
        for layer in (0, 1)
        for x, value in (("k", 0.25), ("v", 0.125))
    }
    q.replace_tensors(tmp_path, oracle.read_tensors(tmp_path) | scales)
    loop = {"loop_settings": {"start": 0, "end": 2, "eval_count": 2}}
    model = load_model(tmp_path, hf_overrides=loop, **LOOP_FP4)
    caches = [layer.self_attn.attn for layer in model.model.layers]
    assert all(cache.kv_cache_dtype.startswith("fp8") for cache in caches)
    assert [float(cache._k_scale) for cache in caches] == [0.25, 0.5] * 2
    assert [float(cache._v_scale) for cache in caches] == [0.125, 0.25] * 2


@DIALECTS
def test_sensenova_picks_the_method_by_itself(dialect, tmp_path):
    ignore = ["lm_head", "model.visual*", "*.in_proj_a", "*.in_proj_b"]
    if dialect == "compressed":
        ignore = ["lm_head", r"re:model\.visual", "re:.*in_proj_[ab]"]
    rules = {
        "visual|in_proj_[ab]": None,
        "in_proj_z": q.nvfp4(dialect, 5e-4),
        "_proj": q.nvfp4(dialect),
    }
    goldens.write_case("release", tmp_path)
    dense = q.quantize_folder(tmp_path, rules, config_for(dialect, ignore=ignore))
    assert_loads(tmp_path, dense, quantization=None)

    stock = "modelopt_fp4" if dialect == "modelopt" else "compressed-tensors"
    assert engine_config(tmp_path, quantization=stock).quant_config.get_name() == stock


def test_other_models_keep_stocks_method(tmp_path):
    write(tmp_path, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    assert engine_config(tmp_path).quant_config.get_name() == "modelopt_fp4"


@DIALECTS
def test_each_of_four_ranks_gets_its_part(dialect, tmp_path, monkeypatch):
    """With two KV heads, each is copied to two ranks."""
    rules = {"k_proj": q.nvfp4(dialect, 7e-4), "_proj": q.nvfp4(dialect)}
    dense = write(tmp_path, rules, config_for(dialect))
    config, stored = engine_config(tmp_path, **LOOP_FP4), oracle.read_tensors(tmp_path)
    prefix, x = "model.layers.0.self_attn", torch.randn(3, 256, device=DEVICE).bfloat16()
    options = {"bias": False, "quant_config": config.quant_config, "params_dtype": x.dtype}
    monkeypatch.setattr(stock_linear, "get_tensor_model_parallel_world_size", lambda: 4)

    def run(layer, parts, x):
        for part, shard in parts.items():
            for name, tensor in stored.items():
                module, _, kind = name.rpartition(".")
                if module == f"{prefix}.{part}" and kind != "bias":
                    getattr(layer, kind).weight_loader(getattr(layer, kind), tensor, *shard)
        layer.quant_method.process_weights_after_loading(layer)
        return layer.quant_method.apply(layer, x).float()

    def expected(part):
        return x.float() @ dense[f"{prefix}.{part}_proj.weight"].to(DEVICE).T

    total = 0
    with single_rank(config), torch.device(DEVICE):
        for rank in range(4):
            monkeypatch.setattr(stock_linear, "get_tensor_model_parallel_rank", lambda r=rank: r)
            qkv = stock_linear.QKVParallelLinear(
                256, 64, 4, 2, prefix=f"{prefix}.qkv_proj", **options
            )
            heads = [
                expected(part).split(64, 1)[rank // (1 if part == "q" else 2)] for part in "qkv"
            ]
            got = run(qkv, {f"{part}_proj": [part] for part in "qkv"}, x)
            torch.testing.assert_close(got, torch.cat(heads, 1), atol=0.02, rtol=0.01)
            out = stock_linear.RowParallelLinear(256, 256, prefix=f"{prefix}.o_proj", **options)
            total += run(out, {"o_proj": []}, x.split(64, 1)[rank])
    torch.testing.assert_close(total, expected("o"), atol=0.02, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["modelopt", "compressed", "mxfp4"])
def test_fp4_tensor_cores_get_the_layers_with_one_global_scale(kind, tmp_path, monkeypatch):
    """Pretends to be Blackwell. vLLM then picks its best kernel for the real card."""
    real = linear.current_context
    monkeypatch.setattr(linear, "current_context", lambda *a: replace(real(*a), card=Card(120)))
    if kind == "mxfp4":
        dense = write(tmp_path, {"_proj": q.mxfp4}, q.compressed_config(q.compressed_group(kind)))
    else:
        dense = write(
            tmp_path, {"k_proj": q.nvfp4(kind, 7e-4), "_proj": q.nvfp4(kind)}, config_for(kind)
        )
    layer = assert_loads(tmp_path, dense).model.layers[0]
    assert layer.mlp.gate_up_proj.quant_method.backend is Backend.NATIVE
    for_qkv = Backend.NATIVE if kind == "mxfp4" else Backend.PLUGIN
    assert layer.self_attn.qkv_proj.quant_method.backend is for_qkv


@pytest.mark.gpu
@pytest.mark.smoke
def test_a_humming_that_reads_scales_another_way_stops_the_start(tmp_path, monkeypatch):
    stock = humming.multiply
    monkeypatch.setattr(humming, "multiply", lambda *a, **k: stock(*a, **k) / 2)
    write(tmp_path, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    with pytest.raises(ValueError, match="q_proj does not give the reference's result"):
        load_model(tmp_path, linear_backend="humming", **LOOP_FP4)


def test_dummy_weights_give_finite_outputs(tmp_path):
    write(tmp_path, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    layer = load_model(tmp_path, load_format="dummy", **LOOP_FP4).model.layers[0].mlp.gate_up_proj
    y, _ = layer(torch.randn(3, 256, device=DEVICE).bfloat16())
    assert y.isfinite().all()
    assert y.std() > 0


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("FalconForCausalLM", {}),  # reorders the rows of its fused q, k and v
        ("Phi3ForCausalLM", {"intermediate_size": 512}),  # fused on disk
        ("DeepseekV3ForCausalLM", {"intermediate_size": 512, "num_key_value_heads": 4}),
        (
            "Gemma4ForCausalLM",  # has no v_proj
            {"intermediate_size": 512, "num_key_value_heads": 2, "num_global_key_value_heads": 2}
            | {"head_dim": 64, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
            | {"attention_k_eq_v": True, "layer_types": ["full_attention"]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families_load(class_name, config, tmp_path):
    model_class = getattr(transformers, class_name)
    sizes = {
        "vocab_size": 320,
        "hidden_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = model_class(model_class.config_class(**sizes, **tokens, **config))
    model.bfloat16().save_pretrained(tmp_path)
    dense = q.quantize_folder(tmp_path, {r"(layers|h)\.0": q.nvfp4("modelopt")}, None)
    recipes = {name: {"quant_algo": "NVFP4"} for name in quantized_on_disk(tmp_path)}
    mixed = q.modelopt_config("MIXED_PRECISION", quantized_layers=recipes)
    q.update_config(tmp_path, quantization_config=mixed)

    loaded = load_model(tmp_path, skip_tokenizer_init=True, **LOOP_FP4)
    (name,) = (name for name in recipes if name.endswith(("down_proj", "4h_to_h")))
    down, weight = loaded.get_submodule(name), dense[f"{name}.weight"].to(DEVICE)
    x = torch.randn(3, weight.shape[1], device=DEVICE, dtype=torch.bfloat16)
    expected = x.float() @ weight.T
    assert (down.quant_method.apply(down, x) - expected).norm() < 0.004 * expected.norm()


def test_a_dense_head_that_the_config_does_not_exclude(tmp_path):
    dense = write(tmp_path, {"_proj": q.nvfp4("compressed")}, config_for("compressed", ignore=[]))
    assert_loads(tmp_path, dense)


def test_an_exclusion_under_the_transformers_backends_other_names(tmp_path):
    families.write_model("gemma3", tmp_path)
    rules = {r"vision|layers\.0\.mlp\.down": None, "_proj": q.nvfp4("modelopt")}
    ignore = ["lm_head", "language_model.model.layers.0.mlp.down_proj"]
    q.quantize_folder(tmp_path, rules, q.modelopt_config(ignore=ignore))
    layers = load_model(tmp_path, model_impl="transformers", **LOOP_FP4).model.language_model.layers
    methods = (layer.mlp.down_proj.quant_method for layer in layers[:2])
    assert [isinstance(method, linear.Fp4LinearMethod) for method in methods] == [False, True]


def test_weights_can_be_reloaded(tmp_path):
    from vllm.model_executor.model_loader import get_model, reload

    rules = {"k_proj": q.nvfp4("modelopt", 7e-4), "_proj": q.nvfp4("modelopt")}
    dense, config = write(tmp_path, rules, q.modelopt_config()), engine_config(tmp_path, **LOOP_FP4)
    with single_rank(config):
        model = get_model(vllm_config=config)
        for parameter in model.parameters():  # as after a deep sleep
            parameter.untyped_storage().fill_(0)
        reload.initialize_layerwise_reload(model)
        model.load_weights(oracle.read_tensors(tmp_path).items())
        reload.finalize_layerwise_reload(model, config.model_config)
    assert fp4_layers(model, dense) == quantized_on_disk(tmp_path)
