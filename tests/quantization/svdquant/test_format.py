"""Nunchaku's layouts against its exporter's output, and the config of format version 1."""

import dataclasses
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.nunchaku import VECTORS, Vector, distance, random_weight
from vllm_loop_plugin.kernels.w4.svdquant import reference
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat, Scheme
from vllm_loop_plugin.quantization.svdquant.tensors import OLDER_NAMES, pack, unpack

FIELDS = {
    "wscales": "scales",
    "smooth_factor": "smoothing",
    "proj_down": "down",
    "proj_up": "up",
    "wtscale": "factors",
    "wcscales": "factors",
}
UPSTREAM_INT4 = {
    "quant_method": "nunchaku",
    "method": "svdquant",
    "weight": {"dtype": "int4", "group_size": 64, "scale_dtype": None},
    "activation": {"dtype": "int4", "group_size": 64, "scale_dtype": None},
}
UPSTREAM_NVFP4 = UPSTREAM_INT4 | {
    "weight": {"dtype": "fp4_e2m1_all", "group_size": 16, "scale_dtype": [None, "fp8_e4m3_nan"]},
    "activation": {"dtype": "fp4_e2m1_all", "group_size": 16, "scale_dtype": "fp8_e4m3_nan"},
}


def same_bits(a, b):
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[a.itemsize]
    return a.dtype == b.dtype and a.view(bits).equal(b.view(bits))


@pytest.mark.parametrize("name", VECTORS)
def test_vectors_unpack_and_pack_back(name):
    vector = Vector(name)
    weight = vector.weight()
    vector.logical.pop("zero_points", None)
    for kind, expected in vector.logical.items():
        if kind in ("wtscale", "wcscales"):
            expected = expected.float().expand(vector.n)
        assert same_bits(getattr(weight, FIELDS.get(kind, kind)), expected), kind
    packed = pack(weight)
    assert packed.keys() == vector.packed.keys()
    assert all(same_bits(packed[kind], vector.packed[kind]) for kind in packed)


@pytest.mark.parametrize("name", VECTORS)
def test_reference_meets_the_vectors(name):
    vector = Vector(name)
    x, weight = vector.ref["x"], vector.weight()
    assert distance(reference.linear(x.float(), weight), vector.ref["y_a16"]) < 1e-6
    expected = vector.ref.get("y_a4", vector.ref["y_a16"])
    assert distance(reference.linear(x, weight, 4), expected.to(x.dtype)) < 1e-4
    shift = reference.UNSIGNED_SHIFT * weight.is_unsigned
    bias = reference.linear(torch.zeros(vector.k), weight) if shift else weight.bias
    assert distance(x.float() @ reference.dequantize(weight).T + bias, vector.ref["y_a16"]) < 1e-6


@given(st.sampled_from(Scheme), st.integers(1, 300), st.integers(1, 300), st.integers(0, 50))
def test_any_size_comes_back(scheme, n, k, rank):
    if scheme.is_awq:
        n, k = n + -n % 4, 64 * (k % 20 + 1)
    weight = random_weight(scheme, n, k, rank)
    back = unpack(pack(weight), scheme, n, k, rank)
    for field in dataclasses.fields(weight):
        before, after = getattr(weight, field.name), getattr(back, field.name)
        assert same_bits(before, after) if torch.is_tensor(before) else before == after


def test_other_spellings_are_read():
    vector = Vector("svdq_nvfp4_wcscales")
    expected = reference.decode(vector.weight())
    older = {new: old for old, new in OLDER_NAMES.items()}
    vector.packed = {older.get(kind, kind): tensor for kind, tensor in vector.packed.items()}
    vector.packed["wtscale"] = torch.tensor([0.25], dtype=vector.dtype)
    assert reference.decode(vector.weight()).equal(expected / 4)
    del vector.packed["wtscale"], vector.packed["wcscales"]
    assert vector.weight().factors.eq(1).all()

    awq = Vector("awq_g64_padded")
    expected = reference.decode(awq.weight())
    awq.packed |= {kind: awq.packed[kind][:5] for kind in ("wscales", "wzeros")}
    assert reference.decode(awq.weight()).equal(expected)


@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.NVFP4])
def test_a_group_of_zeros_rounds_to_zeros(scheme):
    weight = random_weight(scheme, 8, 128)
    assert reference.linear(torch.zeros(128).bfloat16(), weight, 4).equal(weight.bias)


def test_upstream_config_covers_the_decoder_alone():
    assert NunchakuFormat.parse(UPSTREAM_NVFP4) == NunchakuFormat("nvfp4", 32)
    read = NunchakuFormat.parse(UPSTREAM_INT4)
    for name in ("model.layers.0.mlp.gate_proj", "model.language_model.layers.3.linear_attn.o"):
        assert read.scheme(name) is Scheme.INT4
    for name in (
        "lm_head",
        "model.visual.blocks.0.attn.qkv",
        "vision_tower.encoder.layers.0.mlp.fc1",
        "mtp.layers.0.mlp.up_proj",
        "model.layers.0.mlp.gate",
        "model.layers.0.mhc_attn.proj",
    ):
        assert read.scheme(name) is None


def test_lists_pick_layers_and_survive_json():
    written = NunchakuFormat("int4", 24, ("model.layers.3",), (r"re:.*\.o_proj",), ("re:.*fc2",))
    read = NunchakuFormat.parse(json.loads(json.dumps(written.to_dict())))
    assert read == written
    assert UPSTREAM_INT4.items() <= written.to_dict().items()
    assert read.scheme("model.layers.3.self_attn.o_proj") is None
    assert read.scheme("model.layers.30.self_attn.o_proj") is Scheme.AWQ
    assert read.scheme("model.layers.30.mlp.fc2") is Scheme.UNSIGNED_INT4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3, "new": 1}, "format_version is 3. This plugin reads up to version 2"),
        ({"ignored": []}, "Did you mean 'ignore'"),
        ({"rank": "32"}, "rank is '32'"),
        ({"method": "awq"}, "method is 'awq'"),
        ({"weight": {"dtype": "int8"}}, "weight.dtype is 'int8'"),
        ({"weight": {"dtype": "int4", "group_size": 128}}, "weight.group_size is 128"),
        ({"activation": UPSTREAM_NVFP4["activation"]}, "activation.dtype is 'fp4_e2m1_all'"),
        ({"awq_layers": ["re:("]}, "Correct the regular expression"),
        (UPSTREAM_NVFP4 | {"unsigned_layers": ["x"]}, "Only int4 has unsigned"),
    ],
)
def test_bad_configs_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        NunchakuFormat.parse(UPSTREAM_INT4 | change)
