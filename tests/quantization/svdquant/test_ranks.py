"""Each rank's part of a layer under tensor parallelism, built one after another in one process."""

import dataclasses

import pytest
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers import linear as stock

from tests.support import DEVICE
from tests.support.configs import single_rank
from tests.support.nunchaku import FORMATS, distance, random_weight
from vllm_loop_plugin.kernels.w4.svdquant import reference
from vllm_loop_plugin.quantization.svdquant.config import NunchakuConfig
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat, Scheme
from vllm_loop_plugin.quantization.svdquant.linear import NunchakuLinearMethod
from vllm_loop_plugin.quantization.svdquant.tensors import pack

RANKS, RANK, LIMIT = 4, 24, 0.01

pytestmark = pytest.mark.parametrize(
    ("scheme", "bits"),
    [(scheme, bits) for scheme in Scheme for bits in ((16,) if scheme.is_awq else (16, 4))],
)


@pytest.fixture
def on_each_rank(scheme, bits, monkeypatch):
    """Gives the layer that each rank loads from weights by shard id."""
    options = {
        "quant_config": NunchakuConfig(NunchakuFormat(rank=RANK, **FORMATS[scheme])),
        "params_dtype": torch.bfloat16,
        "prefix": "model.layers.0.fc",
    }

    def build(kind, sizes, weights, rank):
        monkeypatch.setattr(stock, "get_tensor_model_parallel_rank", lambda: rank)
        with torch.device(DEVICE):
            layer = kind(*sizes, **options)
        for shard, weight in weights.items():
            for name, tensor in pack(weight).items():
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, shard)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    monkeypatch.setattr(stock, "get_tensor_model_parallel_world_size", lambda: RANKS)
    settings = {"vllm_loop_plugin": {"svdquant_activation_bits": bits}}
    with single_rank(VllmConfig(additional_config=settings)):
        yield lambda *args: [build(*args, rank) for rank in range(RANKS)]


def output(layer, x, bias):
    return layer.quant_method.apply(layer, x.to(DEVICE), bias).float()


@pytest.mark.parametrize("is_fused_on_disk", [False, True])
def test_heads_are_divided_or_copied(scheme, bits, is_fused_on_disk, on_each_rank):
    """Four heads of 40, inside Nunchaku's tiles, and two KV heads, each on two ranks."""
    sizes, x = {"q": 160, "k": 80, "v": 80}, torch.randn(5, 192).bfloat16()
    sizes = {None: sum(sizes.values())} if is_fused_on_disk else sizes
    weights = {shard: random_weight(scheme, n, 192, RANK) for shard, n in sizes.items()}
    whole = torch.cat([reference.linear(x, weight, bits) for weight in weights.values()], 1)
    heads = whole.split(40, 1)
    for rank, layer in enumerate(on_each_rank(stock.QKVParallelLinear, (192, 40, 4, 2), weights)):
        expected = torch.cat([heads[rank], heads[4 + rank // 2], heads[6 + rank // 2]], 1)
        assert distance(output(layer, x, layer.bias), expected) < LIMIT


def test_inputs_are_divided_and_the_bias_counts_once(scheme, bits, on_each_rank):
    k = RANKS * 3 * scheme.group
    weight, x = random_weight(scheme, 100, k, RANK), torch.randn(5, k).bfloat16()
    layers = on_each_rank(stock.RowParallelLinear, (k, 100), {None: weight})
    parts = zip(layers, x.chunk(RANKS, 1), strict=True)
    total = sum(output(layer, own, None if layer.tp_rank else layer.bias) for layer, own in parts)
    assert distance(total, reference.linear(x, weight, bits)) < LIMIT
    unbiased = dataclasses.replace(weight, bias=None)
    assert distance(total, reference.linear(x, unbiased, bits)) > 3 * LIMIT


def test_no_bias_is_computed_in_a_call(scheme, on_each_rank, monkeypatch):
    """A kernel reads its bias early, while the launch before it may still be running."""
    weights = {None: random_weight(scheme, 8, 256, RANK)}
    layer, given = on_each_rank(stock.RowParallelLinear, (256, 8), weights)[0], []
    monkeypatch.setattr(NunchakuLinearMethod, "_multiply", lambda *args: given.append(args[-1]))
    layer.quant_method.apply(layer, torch.zeros(1, 64), layer.bias)
    assert given[0].data_ptr() in [parameter.data_ptr() for parameter in layer.parameters()]
