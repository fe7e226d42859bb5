"""Nunchaku checkpoints through vLLM's own loader, each layer against the dense twin. No engine."""

from unittest.mock import Mock

import pytest
import torch
from vllm.model_executor.layers import linear as stock

from tests.quantization.fp4.test_layers import PARTS
from tests.support import DEVICE, HAS_GPU, families, oracle
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model, single_rank
from tests.support.nunchaku import FORMATS, VECTORS, Vector, distance, quantize_folder, quantizer
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.quantization.backends import KernelContext, why_no_nunchaku_kernels
from vllm_loop_plugin.quantization.svdquant import linear
from vllm_loop_plugin.quantization.svdquant.config import NunchakuConfig
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat, Scheme
from vllm_loop_plugin.quantization.svdquant.linear import NunchakuLinearMethod
from vllm_loop_plugin.quantization.svdquant.tensors import OLDER_NAMES

FOUR_BITS = {"additional_config": {"vllm_loop_plugin": {"svdquant_activation_bits": 4}}}
LOOPED = {"hf_overrides": {"loop_settings": {"start": 0, "end": 1, "eval_count": 2}}}
Q_PROJ, UP_PROJ = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"


def write(folder, scheme=Scheme.INT4, rank=24, shares=(), **sizes):
    sizes = {"num_hidden_layers": 1, "attention_bias": True, "intermediate_size": 320} | sizes
    families.write_model("llama", folder, **sizes)
    rules = {"_proj": quantizer(scheme, rank, shares)}
    return quantize_folder(folder, rules, FORMATS[scheme] | {"rank": rank})


def checked_layers(model, dense):
    """Checks each quantized layer against its dense weights, and returns them by name."""
    layers = {}
    for path, layer in model.named_modules():
        if isinstance(getattr(layer, "quant_method", None), NunchakuLinearMethod):
            parent, _, name = path.rpartition(".")
            parts = [f"{parent}.{part}" for part in PARTS.get(name, [name])]
            weight = torch.cat([dense[f"{part}.weight"] for part in parts])
            bias = torch.cat([dense.get(f"{part}.bias", torch.zeros(0)) for part in parts])
            assert (layer.bias is not None) == bool(len(bias))
            for tokens in (3, 100):
                x = torch.randn(tokens, weight.shape[1], dtype=layer.params_dtype)
                expected = x.float() @ weight.T + (bias if len(bias) else 0)
                y = layer.quant_method.apply(layer, x.to(DEVICE), layer.bias)
                assert distance(y, expected) < 0.006, path
            layers[name] = layer
    assert layers
    return layers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("nunchaku"))
    return path


@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.parametrize("bits", [16, 4])
def test_a_layer_of_vllm_meets_the_vectors(name, bits, folder):
    vector = Vector(name)
    config = NunchakuConfig(NunchakuFormat(rank=vector.rank, **FORMATS[vector.scheme]))
    with single_rank(engine_config(folder, **(FOUR_BITS if bits == 4 else {}))):
        with torch.device(DEVICE):
            options = {"params_dtype": vector.dtype, "prefix": "model.layers.0.fc"}
            layer = stock.ReplicatedLinear(vector.k, vector.n, quant_config=config, **options)
        for kind, tensor in vector.packed.items():
            getattr(layer, kind).weight_loader(getattr(layer, kind), tensor)
        layer.quant_method.process_weights_after_loading(layer)
        y, _ = layer(vector.ref["x"].to(DEVICE))
    expected = vector.ref.get(f"y_a{bits}", vector.ref["y_a16"])
    assert distance(y, expected) < 0.8 * torch.finfo(vector.dtype).eps


@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.NVFP4])
@pytest.mark.parametrize(
    ("shares", "products", "rank"),
    [((), 3, 32), (("smoothing",), 1, 80), (("smoothing", "down"), 1, 32)],
)
def test_projections_quantized_apart_run_together_where_they_can(
    scheme, shares, products, rank, tmp_path
):
    dense = write(tmp_path, scheme, shares=shares, intermediate_size=200)
    qkv = checked_layers(load_model(tmp_path), dense)["qkv_proj"]
    assert sum(name.startswith("qweight") for name, _ in qkv.named_parameters()) == products
    assert len(qkv.down) + -len(qkv.down) % 16 == rank


@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.AWQ])
def test_projections_fused_on_disk_under_older_names(scheme, tmp_path):
    families.write_model("llama", tmp_path, num_hidden_layers=1, attention_bias=True)
    tensors = oracle.read_tensors(tmp_path)
    sizes = {}
    for fused, parent, kinds in [("qkv", "self_attn", "weight bias"), ("gate_up", "mlp", "weight")]:
        for kind in kinds.split():
            names = [f"model.layers.0.{parent}.{part}.{kind}" for part in PARTS[f"{fused}_proj"]]
            whole = f"model.layers.0.{parent}.{fused}_proj.{kind}"
            sizes[whole] = {name: len(tensors[name]) for name in names}
            tensors[whole] = torch.cat([tensors.pop(name) for name in names])
    dense = quantize_folder(tmp_path, {"_proj": quantizer(scheme, 32)}, FORMATS[scheme], tensors)
    for whole, parts in sizes.items():
        dense |= zip(parts, dense[whole].split(list(parts.values())), strict=True)
    older = {new: old for old, new in OLDER_NAMES.items()}
    stored = {name.rpartition("."): t for name, t in oracle.read_tensors(tmp_path).items()}
    q.replace_tensors(tmp_path, {f"{m}.{older.get(k, k)}": t for (m, _, k), t in stored.items()})
    assert len(checked_layers(load_model(tmp_path), dense)) == 4


def test_mixed_schemes_rank_zero_and_another_dtype(tmp_path):
    families.write_model("qwen3", tmp_path, num_hidden_layers=1)
    rules = {"o_proj": None, "mlp": quantizer(Scheme.AWQ), "_proj": quantizer(Scheme.INT4, 0)}
    lists = {"ignore": (r"re:.*\.o_proj",), "awq_layers": ("model.layers.0.mlp",), "rank": 0}
    dense = quantize_folder(tmp_path, rules, lists)
    layers = checked_layers(load_model(tmp_path, dtype="bfloat16" if HAS_GPU else "half"), dense)
    schemes = {name: layer.quant_method.scheme.name for name, layer in layers.items()}
    assert schemes == {"qkv_proj": "INT4", "gate_up_proj": "AWQ", "down_proj": "AWQ"}


@pytest.mark.parametrize("args", [{}, FOUR_BITS], ids=["a16", "a4"])
def test_an_unsigned_layer_keeps_its_bias_though_the_model_has_none(args, tmp_path):
    vector, module = Vector("svdq_int4_unsigned"), "model.layers.0.mlp.down_proj"
    sizes = {"hidden_size": vector.n, "intermediate_size": vector.k, "num_hidden_layers": 1}
    families.write_model("qwen3", tmp_path, **sizes)
    tensors = oracle.read_tensors(tmp_path) | {f"{module}.{k}": t for k, t in vector.packed.items()}
    del tensors[f"{module}.weight"]
    lists = {"rank": 16, "ignore": ("re:(?!.*down_proj)",), "unsigned_layers": (module,)}
    quantize_folder(tmp_path, {}, lists)
    q.replace_tensors(tmp_path, tensors)
    layer = load_model(tmp_path, dtype="half", **args).get_submodule(module)
    y = layer.quant_method.apply(layer, vector.ref["x"].to(DEVICE), layer.bias)
    assert distance(y, vector.ref["y_a4" if args else "y_a16"]) < 1e-3


@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.NVFP4, Scheme.AWQ, Scheme.SMOOTHED_AWQ])
def test_dummy_weights_are_finite_and_run_as_one_product(scheme, tmp_path):
    write(tmp_path, scheme)
    (tmp_path / "model.safetensors").unlink()
    layer = load_model(tmp_path, load_format="dummy").model.layers[0].self_attn.qkv_proj
    y = layer.quant_method.apply(layer, torch.randn(2, 256, device=DEVICE).bfloat16())
    assert 0.01 < y.float().std() < 1
    assert not hasattr(layer, "qweight_1")


@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.NVFP4, Scheme.AWQ, Scheme.SMOOTHED_AWQ])
def test_weights_can_be_reloaded(scheme, tmp_path):
    from vllm.model_executor.model_loader import get_model, reload

    write(tmp_path, scheme)
    config = engine_config(tmp_path)
    with single_rank(config):
        model = get_model(vllm_config=config)
        dense = write(tmp_path, scheme)
        reload.initialize_layerwise_reload(model)
        model.load_weights(oracle.read_tensors(tmp_path).items())
        reload.finalize_layerwise_reload(model, config.model_config)
        checked_layers(model, dense)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


def with_value(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view_as(tensor)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        *(
            (lambda t, kind=kind: t.pop(f"{Q_PROJ}.{kind}"), f"lacks {Q_PROJ}.{kind}")
            for kind in ("qweight", "wscales", "smooth_factor", "proj_down", "proj_up", "bias")
        ),
        (changed(f"{UP_PROJ}.qweight", lambda t: t[:320]), rf"{UP_PROJ}.qweight .*\[384, 128\]"),
        (changed(f"{UP_PROJ}.wscales", lambda t: t.to(q.E4M3)), f"{UP_PROJ}.wscales is .*float8"),
        (changed(f"{UP_PROJ}.wscales", with_value(torch.nan)), f"{UP_PROJ}.wscales holds NaN"),
        (changed(f"{UP_PROJ}.smooth_factor", with_value(0)), f"{UP_PROJ}.smooth_factor holds 0"),
        (changed(f"{UP_PROJ}.bias", with_value(0.5)), f"{UP_PROJ}.bias is not zero"),
        (changed(f"{UP_PROJ}.wtscale", lambda _: torch.ones(1)), f"{UP_PROJ}.wtscale has no place"),
        (changed("lm_head.qweight", lambda _: torch.ones(1)), "lm_head.qweight, but that layer is"),
    ],
)
@pytest.mark.parametrize("args", [{}, LOOPED], ids=["plain", "looped"])
def test_a_bad_tensor_stops_the_load_and_is_named(edit, message, args, folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    tensors = oracle.read_tensors(folder)
    edit(tensors)
    q.replace_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, skip_tokenizer_init=True, **args)


def test_a_missing_dense_layer_is_named(tmp_path):
    module = "model.layers.0.self_attn.o_proj"
    families.write_model("qwen3", tmp_path, num_hidden_layers=1)
    rules = {"o_proj": None, "_proj": quantizer(Scheme.INT4, 32)}
    quantize_folder(tmp_path, rules, {"ignore": (module,)})
    tensors = oracle.read_tensors(tmp_path)
    del tensors[f"{module}.weight"]
    q.replace_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=f"lacks {module}.weight"):
        load_model(tmp_path)


def test_a_missing_shard_is_noticed_without_headers(tmp_path):
    write(tmp_path)
    tensors = oracle.read_tensors(tmp_path)
    del tensors["model.layers.0.self_attn.k_proj.proj_down"]
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"lacks model.layers.0.self_attn.k_proj.proj_down"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("stored", "args", "message"),
    [
        ({"rank": 48}, {}, r"proj_(up|down) is .* of shape \[\d+, 32\], but .* \[\d+, 48\]"),
        ({"rank": 20}, {}, "proj_(up|down) has a rank above the config's 20"),
        ({"precision": "nvfp4"}, {}, "wscales is torch.bfloat16 .* needs torch.float8_e4m3fn"),
        ({"awq_layers": ("re:.*",)}, {}, "lacks .*_proj.wzeros, which AWQ needs"),
        (
            {"ignore": ("model.layers.0.mlp",)},
            {},
            "gate_proj.qweight, but that layer is unquantized",
        ),
        (
            {"ignore": (Q_PROJ,)},
            {},
            "splits .*qkv_proj, .*q_proj is unquantized, .*k_proj is SVDQuant",
        ),
        ({}, {"linear_backend": "marlin"}, "--linear-backend is marlin"),
        (
            {},
            {"additional_config": {"vllm_loop_plugin": {"svdquant_activation_bits": 8}}},
            "svdquant_activation_bits is 8. Set it to 16 or 4",
        ),
    ],
)
def test_a_config_that_disagrees_is_refused(stored, args, message, folder):
    config = NunchakuFormat(**{"rank": 24} | stored).to_dict()
    with pytest.raises(ValueError, match=message):
        load_model(folder, hf_overrides={"quantization_config": config}, **args)


@pytest.mark.parametrize(
    ("scheme", "name", "inputs", "ranks", "message"),
    [
        (Scheme.INT4, "fc", 192, 2, "96 inputs on each rank, .* multiple of 64"),
        (Scheme.AWQ, "fc", 96, 1, "96 inputs, but AWQ holds only multiples of 4 and 64"),
        (Scheme.UNSIGNED_INT4, "kv_b_proj", 128, 1, "kv_b_proj is in unsigned_layers"),
    ],
)
def test_a_layer_that_cannot_run_is_refused(
    scheme, name, inputs, ranks, message, folder, monkeypatch
):
    def build():
        config = NunchakuConfig(NunchakuFormat(**FORMATS[scheme]))
        layer = stock.RowParallelLinear(inputs, 8, quant_config=config, prefix=f"layers.0.{name}")
        layer.qweight.weight_loader(layer.qweight, torch.zeros(1))

    monkeypatch.setattr(stock, "get_tensor_model_parallel_world_size", lambda: ranks)
    with single_rank(engine_config(folder)), pytest.raises(ValueError, match=message):
        build()


def test_a_value_that_fp16_cannot_hold_is_refused(tmp_path):
    write(tmp_path)
    tensors = oracle.read_tensors(tmp_path)
    changed(f"{UP_PROJ}.smooth_factor", with_value(1e-9))(tensors)
    q.replace_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=f"{UP_PROJ}.smooth_factor does not fit torch.float16"):
        load_model(tmp_path, dtype="half")


def test_experts_must_be_ignored(tmp_path):
    families.write_model("qwen3_moe", tmp_path, num_hidden_layers=1)
    dense = quantize_folder(tmp_path, {"self_attn.*proj": quantizer(Scheme.INT4, 32)}, {})
    with pytest.raises(ValueError, match="covers the experts"):
        load_model(tmp_path)
    ignoring = NunchakuFormat(ignore=(r"re:.*\.experts",)).to_dict()
    checked_layers(load_model(tmp_path, hf_overrides={"quantization_config": ignoring}), dense)


def test_awq_of_version_2_does_not_start_without_its_smoothing(tmp_path):
    write(tmp_path, Scheme.AWQ)
    stored = q.read_config(tmp_path)["quantization_config"]
    q.update_config(tmp_path, quantization_config=stored | {"format_version": 2})
    with pytest.raises(ValueError, match=f"lacks {Q_PROJ}.smooth_factor"):
        load_model(tmp_path)


def test_the_flag_on_a_dense_checkpoint_says_so(tmp_path):
    families.write_model("qwen3", tmp_path, num_hidden_layers=1)
    with pytest.raises(ValueError, match="the checkpoint is not quantized"):
        engine_config(tmp_path, quantization="nunchaku")


def test_the_choice_of_kernels():
    assert not any(
        why_no_nunchaku_kernels(KernelContext(Card(capability))) for capability in (80, 89, 90, 120)
    )
    others = [
        KernelContext(Card(75)),
        KernelContext(Card(0)),
        KernelContext(Card(90), is_16_bit=False),
    ]
    assert all(
        map(why_no_nunchaku_kernels, [*others, KernelContext(Card(90), kernels="reference")])
    )


def test_the_reference_runs_where_kernels_cannot_be_compiled(monkeypatch, tmp_path):
    monkeypatch.setattr(linear, "why_no_nunchaku_kernels", lambda _: None)
    monkeypatch.setattr(linear, "compile_kernels", Mock(side_effect=ImportError("no NVRTC")))
    dense = write(tmp_path)
    checked_layers(load_model(tmp_path), dense)
    assert linear.compile_kernels.called
