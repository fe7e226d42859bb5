"""FP4 experts through vLLM's own layer and loader, on each back end, against dense formulas."""

import re

import pytest
import torch
from torch.nn.functional import gelu, silu
from vllm.config import KernelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

from tests.support import DEVICE, families
from tests.support import quantize as q
from tests.support.configs import load_model, single_rank
from vllm_loop_plugin.kernels.w4.experts import marlin
from vllm_loop_plugin.quantization.backends import Backend
from vllm_loop_plugin.quantization.fp4.config import LoopFp4Config

BACKENDS = pytest.mark.parametrize(
    "backend", ["auto", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("humming", "marlin"))]
)
PREFIX, NAMES = "model.layers.0.mlp.experts", ("gate_proj", "down_proj", "up_proj")
COMPRESSED_MXFP4 = q.compressed_config(q.compressed_group("mxfp4"))
DEEPSEEK = {"quant_method": "deepseek_v4_fp8", "activation_scheme": "dynamic"}
DEEPSEEK |= {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}


def swiglu(gate, up):
    return silu(gate) * up


def draw(quantizer, hidden=320, width=160, count=4, gain=1.0, bias=False, names=NAMES):
    """The tensors on disk, and for each expert the dense (gate, down, up) with their biases."""
    stored, dense = {}, []
    for expert in range(count):
        dense.append([])
        for name in names:
            shape = (hidden, width) if name == names[1] else (width, hidden)
            weight = torch.randn(shape, device=DEVICE) * gain / shape[1] ** 0.5
            tensors, values = quantizer(expert, name)(weight)
            offsets = torch.randn(shape[0], device=DEVICE).bfloat16() * bias
            tensors |= {"bias": offsets} if bias else {}
            stored |= {f"{expert}.{name}.{kind}": tensor for kind, tensor in tensors.items()}
            dense[-1].append((values, offsets))
    return stored, dense


def mxfp4(expert, name):
    return q.mxfp4


def load(config, stored, dense, backend="auto", top_k=2, additional_config=(), **options):
    kernels = KernelConfig(moe_backend=backend)
    vllm_config = VllmConfig(kernel_config=kernels, additional_config=dict(additional_config))
    width, hidden = dense[0][0][0].shape
    options |= {"quant_config": LoopFp4Config.from_config(config), "prefix": PREFIX}
    with single_rank(vllm_config), torch.device(DEVICE):
        runner = FusedMoEFactory(len(dense), top_k, hidden, width, None, torch.bfloat16, **options)
        layer = runner.routed_experts
        list(layer.load_weights(stored.items()))
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def assert_mixes(layer, dense, activation=swiglu, ids=None):
    """For a few tokens and for more, each token on its own."""
    for tokens in (1, 3, 70):
        x = torch.randn(tokens, dense[0][0][0].shape[1], device=DEVICE).bfloat16()
        weights, chosen = torch.rand(tokens, len(dense), device=DEVICE).topk(layer.top_k)
        chosen = chosen if ids is None else torch.tensor(ids, device=DEVICE).repeat(tokens, 1)
        expected = torch.zeros_like(x, dtype=torch.float32)
        for expert, (gate, down, up) in enumerate(dense):
            inner = activation(*(x.float() @ weight.T + bias for weight, bias in (gate, up)))
            share = (weights * (chosen == expert)).sum(1, keepdim=True)
            expected += share * (inner @ down[0].T + down[1])
        y = layer.forward_modular(x, weights, chosen.int())
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        assert ((y - expected).norm(dim=1) < 0.012 * expected.norm(dim=1)).all(), tokens


@BACKENDS
@pytest.mark.parametrize(("hidden", "width", "count"), [(320, 160, 4), (2880, 2880, 2)])
def test_sizes_that_fit_no_tile(hidden, width, count, backend):
    stored, dense = draw(mxfp4, hidden, width, count)
    assert_mixes(load(COMPRESSED_MXFP4, stored, dense, backend), dense)


@BACKENDS
@pytest.mark.parametrize("dialect", ["modelopt", "compressed"])
@pytest.mark.smoke
def test_gate_and_up_keep_their_global_scales(dialect, backend):
    def quantizer(expert, name):
        ratio = (0.5, 1, 1.5, 2)[expert] if name == "up_proj" else 1
        return q.nvfp4(dialect, 3e-4 * ratio * (1 + expert), input_scale=expert != 2)

    stored, dense = draw(quantizer)
    config = q.compressed_config(q.compressed_group("nvfp4"))
    config = q.modelopt_config() if dialect == "modelopt" else config
    assert_mixes(load(config, stored, dense, backend), dense)


@BACKENDS
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_gpt_oss_biases_and_activation(kind, backend):
    def activation(gate, up):
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)

    quantizer = mxfp4 if kind == "mxfp4" else lambda *_: q.nvfp4("modelopt")
    stored, dense = draw(quantizer, gain=3.0, bias=True)
    config = COMPRESSED_MXFP4 if kind == "mxfp4" else q.modelopt_config()
    layer = load(config, stored, dense, backend, activation="swigluoai", has_bias=True)
    assert_mixes(layer, dense, activation)


@BACKENDS
@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("weight_scale", lambda bits: bits),
        ("weight_scale", lambda bits: bits.view(torch.float8_e8m0fnu)),
        ("weight_scale_inv", lambda bits: (bits - 127.0).exp2()),
    ],
    ids=["uint8", "e8m0", "fp32"],
)
def test_deepseek_v4_with_large_values_under_its_limit(name, convert, backend):
    def quantize(weight):
        tensors, values = q.mxfp4(weight)
        codes = tensors["weight_packed"].view(torch.int8)
        return {"weight": codes, name: convert(tensors["weight_scale"])}, values

    names = ("w1", "w2", "w3")
    stored, dense = draw(lambda *_: quantize, gain=20.0, names=names)
    layer = load(DEEPSEEK, stored, dense, backend, swiglu_limit=10.0, ckpt_names=names)
    assert_mixes(layer, dense, lambda gate, up: swiglu(gate.clamp(max=10), up.clamp(-10, 10)))


@BACKENDS
def test_gelu_and_more_experts_per_token_than_a_cluster_has_blocks(backend):
    stored, dense = draw(mxfp4, count=12)
    layer = load(COMPRESSED_MXFP4, stored, dense, backend, top_k=11, activation="gelu_tanh")
    assert_mixes(layer, dense, lambda gate, up: gelu(gate, approximate="tanh") * up)


@BACKENDS
def test_uneven_routing(backend):
    stored, dense = draw(mxfp4)
    layer = load(COMPRESSED_MXFP4, stored, dense, backend)
    assert_mixes(layer, dense, ids=[3, 1])  # two experts get nothing
    assert_mixes(layer, dense, ids=[2, -1])
    none = torch.empty(0, 2, device=DEVICE)
    assert layer.forward_modular(none.new_empty(0, 320).bfloat16(), none, none.int()).shape == (
        0,
        320,
    )


@BACKENDS
def test_experts_of_another_rank_add_nothing(backend):
    stored, dense = draw(mxfp4)
    layer = load(COMPRESSED_MXFP4, stored, dense, backend, top_k=4)
    layer._expert_map = torch.tensor([-1, 0, 1, -1, 2, 3], dtype=torch.int32, device=DEVICE)
    absent = [(0 * weight, bias) for weight, bias in dense[0]]
    assert_mixes(layer, [absent, *dense[:2], absent, *dense[2:]])


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("2.up_proj.weight_packed", None, "lacks"),
        ("3.down_proj.weight_scale", None, "lacks"),
        ("1.gate_proj.weight_scale", torch.full((160, 10), 0.3), "powers of two"),
        ("1.gate_proj.weight_scale", torch.full((160, 10), torch.nan), "holds nan"),
        ("0.down_proj.weight_scale", torch.full((320, 5), 255).byte(), "holds NaN"),
        ("0.down_proj.weight_packed", torch.zeros(320, 96).byte(), "of shape [320, 80]"),
    ],
)
def test_a_bad_tensor_is_named_with_its_layer_and_expert(name, tensor, problem):
    stored, dense = draw(mxfp4)
    stored = {key: value for key, value in (stored | {name: tensor}).items() if value is not None}
    with pytest.raises(ValueError, match=re.escape(problem)) as raised:
        load(COMPRESSED_MXFP4, stored, dense)
    assert f"{PREFIX}.{name}" in str(raised.value)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "hidden", "width"),
    [("auto", 2048, 768), ("auto", 2880, 2880), ("marlin", 2048, 768)],
)
def test_packing_needs_less_than_one_more_layer(backend, hidden, width):
    stored, dense = draw(mxfp4, hidden, width, count=1)
    stored = {f"{e}{name[1:]}": tensor for e in range(32) for name, tensor in stored.items()}
    torch.cuda.reset_peak_memory_stats()
    layer = load(COMPRESSED_MXFP4, stored, 32 * dense, backend)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    print("layers more:", extra / sum(tensor.nbytes for tensor in stored.values()))
    assert extra < sum(tensor.nbytes for tensor in stored.values())
    assert_mixes(layer, 32 * dense)


def test_routing_by_token_id_is_refused_where_rows_are_gathered():
    layer = load(COMPRESSED_MXFP4, *draw(mxfp4))
    layer.moe_config.has_hash_routing, layer.moe_config.moe_parallel_config.dp_size = True, 2
    with single_rank(VllmConfig()), pytest.raises(ValueError, match="routing by token id"):
        type(layer.quant_method)(layer.quant_method.fp4, layer)


def test_marlin_is_refused_where_it_would_zero_a_scale(monkeypatch):
    choose = "vllm_loop_plugin.quantization.fp4.experts.choose_expert_backend"
    monkeypatch.setattr(choose, lambda *_: Backend.MARLIN)
    stored, dense = draw(lambda *_: q.nvfp4("modelopt"))
    scales = stored["1.down_proj.weight_scale"].view(torch.uint8)
    scales[0, :2] = torch.tensor([448, 2**-8]).to(q.E4M3).view(torch.uint8)
    with pytest.raises(ValueError, match=f"Marlin would zero .* of {PREFIX}. Install humming"):
        load(q.modelopt_config(), stored, dense)


def test_another_activation_is_refused():
    with pytest.raises(ValueError, match=f"the activation gelu of {PREFIX}"):
        load(COMPRESSED_MXFP4, *draw(mxfp4), activation="gelu")


def test_a_config_that_targets_experts_by_their_own_names():
    names = ("w1", "w2", "w3")
    stored, dense = draw(mxfp4, names=names)
    config = q.compressed_config(q.compressed_group("mxfp4", [r"re:.*experts\.\d+\.w[123]$"]))
    layer = load(config, stored, dense, ckpt_names=names)
    assert_mixes(layer, dense)
    assert layer.w13_weight_packed.numel() > 0  # the name by which vLLM offloads it


def test_stacked_experts_are_refused():
    layer_tensors, dense = draw(mxfp4)
    stacked = {"0.up_proj.weight_packed": torch.zeros(4, 160, 160).byte()}
    with pytest.raises(ValueError, match=f"the stacked experts of {PREFIX}"):
        load(COMPRESSED_MXFP4, layer_tensors | stacked, dense)


def test_experts_that_the_config_excludes_but_are_quantized(tmp_path):
    families.write_model("qwen3_moe", tmp_path, num_hidden_layers=1)
    config = q.modelopt_config(ignore=["lm_head", "*.mlp"])
    q.quantize_folder(tmp_path, {"_proj": q.nvfp4("modelopt")}, config)
    with pytest.raises(ValueError, match=r"experts.0.gate_proj.weight_scale, but the config"):
        load_model(tmp_path, quantization="loop_fp4")


@pytest.mark.gpu
@pytest.mark.smoke
def test_a_back_end_that_reads_scales_another_way_stops_the_start(monkeypatch):
    def halving(experts, dtype, pack=marlin.pack):
        return pack(
            experts._replace(down=experts.down._replace(factors=experts.down.factors / 2)), dtype
        )

    monkeypatch.setattr(marlin, "pack", halving)
    with pytest.raises(ValueError, match="does not give the reference's result on Marlin"):
        load(COMPRESSED_MXFP4, *draw(mxfp4), "marlin")
