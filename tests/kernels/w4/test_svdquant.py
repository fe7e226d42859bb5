"""The SVDQuant and AWQ kernels. A Hopper card also runs them as they are built for other cards."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from tests.support import DEVICE
from tests.support.chains import replayed_chain
from tests.support.nunchaku import VECTORS, Vector, distance, random_weight
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.w4.svdquant import (
    few_tokens,
    layout,
    linear,
    many_tokens,
    prepare,
    reference,
    via_cublas,
)
from vllm_loop_plugin.kernels.w4.svdquant.layout import Codes, LayerSpec
from vllm_loop_plugin.quantization.svdquant.format import Scheme

gpu = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16
KERNELS = pytest.mark.parametrize(
    ("kernel", "is_tuned"),
    [
        (few_tokens, True),
        (many_tokens, True),
        (via_cublas, True),
        (few_tokens, False),
        (via_cublas, False),
    ],
    ids=["few", "many", "cublas", "portable-few", "portable-cublas"],
)
MODES = pytest.mark.parametrize(
    ("scheme", "bits"),
    [(Scheme.AWQ, 16), (Scheme.SMOOTHED_AWQ, 16), (Scheme.UNSIGNED_INT4, 4)]
    + [(scheme, bits) for scheme in (Scheme.INT4, Scheme.NVFP4) for bits in (16, 4)],
)


pytestmark = pytest.mark.usefixtures("other_cards_run_as_ptx")


def limit(dtype):
    """Inputs, weights and outputs are each rounded about once."""
    return 0.8 * torch.finfo(dtype).eps


def card(is_tuned):
    own = card_of(torch.device("cuda", 0))
    if is_tuned and not own.is_tuned:
        pytest.skip("needs Hopper")
    return own if is_tuned else own._replace(capability=86)


def multiply(kernel, is_tuned, x, weight, bits=16):
    tensors = {name: t.to(DEVICE) for name, t in vars(weight).items() if torch.is_tensor(t)}
    weight = dataclasses.replace(weight, **tensors)
    if weight.is_unsigned and bits == 16:  # then the shift is part of the bias
        bias = reference.linear(torch.zeros_like(x[0]), weight)
        weight = dataclasses.replace(weight, bias=bias, is_unsigned=False)
    layer = layout.spec_of(weight, x.dtype, rounds=bits == 4 and weight.offsets is None)
    plan = kernel.plan(layer, card(is_tuned), next(s for s in linear.SIZES if s >= len(x)))
    padded = pad(x, (0, layer.k - x.shape[1]))
    return kernel.multiply(padded, layout.pack(weight, x.dtype), weight.bias, plan)


def inputs(tokens, k, dtype=BF16):
    return torch.randn(tokens, k, device=DEVICE, dtype=dtype)


def call(x, weight, packed, bits=16, batch_invariant=False):
    options = {"is_unsigned": weight.is_unsigned, "batch_invariant": batch_invariant}
    operands = (len(weight.codes), *packed, weight.bias)
    return linear.svdquant_linear(x, *operands, rounds=bits == 4, **options)


@gpu
@KERNELS
@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.smoke
def test_kernels_meet_the_vectors(kernel, is_tuned, name):
    vector = Vector(name)
    for bits in (16, 4):
        y = multiply(kernel, is_tuned, vector.ref["x"].to(DEVICE), vector.weight(), bits)
        assert distance(y, vector.ref.get(f"y_a{bits}", vector.ref["y_a16"])) < limit(vector.dtype)


@gpu
@KERNELS
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.NVFP4, Scheme.AWQ])
def test_unit_vectors_read_back_every_weight_exactly(kernel, is_tuned, scheme, dtype):
    weight = random_weight(scheme, 200, 128, rank=0, dtype=dtype, bias=False, device=DEVICE)
    if scheme is Scheme.NVFP4:  # every finite E4M3 value: zero, subnormal and negative too
        bits = torch.randint(127, (200, 8)) + 128 * torch.randint(2, (200, 8))
        scales = bits.byte().view(torch.float8_e4m3fn).to(DEVICE)
        weight = dataclasses.replace(weight, scales=scales, factors=None)
    weight = dataclasses.replace(weight, smoothing=None)
    columns = multiply(kernel, is_tuned, torch.eye(128, device=DEVICE, dtype=dtype), weight)
    assert columns.T.equal(reference.decode(weight).to(dtype))


@gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.smoke
def test_a_gpu_that_drops_subnormals_is_noticed(dtype, monkeypatch):
    layer, device = LayerSpec(64, 64, 0, Codes.SIGNED, False, dtype), torch.device("cuda", 0)
    monkeypatch.setattr(linear, "keeps_subnormals", linear.keeps_subnormals.__wrapped__)
    linear.compile_kernels(layer, device, batch_invariant=True)
    monkeypatch.setattr(few_tokens, "multiply", lambda x, *_: torch.zeros_like(x))
    with pytest.raises(RuntimeError, match="subnormal"):
        linear.compile_kernels(layer, device, batch_invariant=True)


@gpu
@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.AWQ, Scheme.SMOOTHED_AWQ])
@pytest.mark.smoke
def test_tiny_and_huge_inputs_lose_no_precision(scheme, size):
    weight = random_weight(scheme, 200, 1024, bias=False, device=DEVICE)
    x = inputs(8, 1024) * size
    y, expected = multiply(few_tokens, True, x, weight), reference.linear(x, weight)
    assert distance(y.float() / size, expected.float() / size) < limit(BF16)


@gpu
@pytest.mark.parametrize("size", [64, 4096])
@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.UNSIGNED_INT4, Scheme.NVFP4])
@pytest.mark.smoke
def test_activations_are_rounded_exactly_as_the_reference_does(scheme, size):
    weight = random_weight(scheme, 8, 320, device=DEVICE)
    weight.smoothing[:64] = 1
    x = inputs(41, 320) * torch.logspace(-4, 3.3, 41, device=DEVICE, dtype=BF16)[:, None]
    x[0], x[1, :64] = 0, torch.arange(64) % 15 / 2  # many ties
    plan = prepare.plan(layout.spec_of(weight, BF16, rounds=True), card_of(x.device), size)
    z = ((x + reference.UNSIGNED_SHIFT * weight.is_unsigned).float() / weight.smoothing).to(BF16)
    expected = reference.round_activations(z, weight.is_fp4, weight.is_unsigned).to(BF16)
    assert prepare.run(x, layout.pack(weight, BF16), plan)[:, :320].equal(expected)


@gpu
@KERNELS
@MODES
@settings(max_examples=4)
@given(data=st.data())
def test_any_size(kernel, is_tuned, scheme, bits, data):
    sizes = (st.integers(8, 700), st.integers(30, 3000), st.integers(0, 70), st.integers(4, 140))
    n, k, rank, tokens = data.draw(st.tuples(*sizes))
    weight, x = random_weight(scheme, n, k, rank, device=DEVICE), inputs(tokens, k)
    expected = reference.linear(x, weight, bits)
    assert distance(multiply(kernel, is_tuned, x, weight, bits), expected) < limit(BF16)


@gpu
@pytest.mark.parametrize("bits", [16, 4])
def test_a_weight_larger_than_the_scratch_buffer(bits, monkeypatch):
    monkeypatch.setattr(via_cublas, "SCRATCH_BYTES", 1)
    weight, x = random_weight(Scheme.INT4, 700, 128, 16, device=DEVICE), inputs(3, 128)
    y = multiply(via_cublas, False, x, weight, bits)
    assert distance(y, reference.linear(x, weight, bits)) < limit(BF16)


@gpu
@MODES
@pytest.mark.parametrize(
    ("n", "k", "rank", "dtype"),
    [(101, 2896, 96, BF16), (6144, 1024, 32, FP16), (40000, 4160, 16, BF16)],
)
def test_every_token_count(scheme, bits, n, k, rank, dtype):
    weight = random_weight(scheme, n, k, rank, dtype, device=DEVICE)
    packed = layout.pack(weight, dtype)
    for tokens in (1, 7, 8, 9, 16, 17, 32, 33, 64, 65, 300, 1000, 2049):
        x = inputs(tokens, k + 8, dtype)[:, 1 : k + 1]  # neither contiguous nor aligned
        error = distance(call(x, weight, packed, bits), reference.linear(x, weight, bits))
        assert error < limit(dtype), tokens
    assert call(x[:0], weight, packed, bits).shape == (0, n)


@gpu
@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("tokens", [4, 50, 300, 3000])
def test_a_chain_of_layers_compiled_and_in_a_cuda_graph(bits, tokens):
    """Each kernel starts early, and must still wait for its input and for its own branch."""
    weight = random_weight(Scheme.INT4, 2048, 2048, device=DEVICE)
    packed, x = layout.pack(weight, BF16), inputs(tokens, 2048)
    for y, awaited in replayed_chain(lambda x: call(x, weight, packed, bits), x, rounds=20):
        assert y.isfinite().all()
        assert torch.equal(y, awaited)


@gpu
@MODES
@pytest.mark.parametrize("is_tuned", [True, False])
def test_batch_invariance(scheme, bits, is_tuned, monkeypatch):
    monkeypatch.setattr(linear, "card_of", lambda _: card(is_tuned))
    weight, x = random_weight(scheme, 256, 2048, device=DEVICE), inputs(3000, 2048)
    packed = layout.pack(weight, BF16)
    alone, among_others = (call(rows, weight, packed, bits, True) for rows in (x[-1:], x))
    assert alone.equal(among_others[-1:])
    assert distance(among_others, reference.linear(x, weight, bits)) < limit(BF16)


@pytest.mark.parametrize("scheme", Scheme)
def test_a_layer_is_the_same_before_and_after_packing(scheme):
    """Or its kernels would be compiled while serving."""
    weight = random_weight(scheme, 100, 200, rank=24)
    after = layout.spec_of_packed(
        layout.pack(weight, BF16), 100, BF16, is_unsigned=weight.is_unsigned
    )
    assert after == layout.spec_of(weight, BF16)


@given(
    n=st.integers(1, 300_000),
    groups=st.integers(1, 500),
    codes=st.sampled_from(Codes),
    sms=st.sampled_from([16, 78, 114, 132]),
    is_tuned=st.booleans(),
)
def test_every_kernel_fits_its_card(n, groups, codes, sms, is_tuned):
    layer = LayerSpec(n, 64 * groups, 32, codes, True, BF16)
    programs = linear.programs_for(layer, Card(90 if is_tuned else 86, sms))
    assert max(each.shared_bytes for each in programs) <= (226 if is_tuned else 98) * 1024


@pytest.mark.parametrize(("n", "is_one_wave"), [(12288, True), (1024, False), (248320, False)])
def test_each_block_can_have_an_sm_if_there_are_enough(n, is_one_wave):
    layer, hopper = LayerSpec(n, 4096, 32, Codes.SIGNED, True, BF16), Card(90, 132)
    for one_block_per_sm in (False, True):
        program = few_tokens.plan(
            layer._replace(one_block_per_sm=one_block_per_sm), hopper, 8
        ).program
        assert (2 * program.shared_bytes > 228 * 1024) == (one_block_per_sm and is_one_wave)


@pytest.mark.parametrize(
    ("capability", "layer"),
    [
        (90, LayerSpec(101, 2944, 96, Codes.SIGNED, True, BF16)),
        (80, LayerSpec(4096, 4096, 32, Codes.FP4, True, BF16, rounds=True)),
        (86, LayerSpec(4096, 4096, 32, Codes.SIGNED, True, BF16)),
        (89, LayerSpec(12288, 4096, 0, Codes.WITH_OFFSETS, False, FP16)),
        (120, LayerSpec(576, 1536, 16, Codes.FP4, True, FP16)),
    ],
)
def test_kernels_compile_without_a_gpu(capability, layer):
    programs = linear.programs_for(layer, Card(capability, 100))
    for program in {each.name: each for each in sorted(programs, key=str)}.values():
        assert program.compile()[:4] == b"\x7fELF"
