"""The SVDQuant and AWQ kernels. On a CPU, Triton's run in its interpreter, which lacks BF16."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from tests.support import DEVICE, HAS_GPU
from tests.support.nunchaku import VECTORS, Vector, distance, random_weight
from vllm_loop_plugin.kernels.svdquant import few_tokens, layout, reference, tiled
from vllm_loop_plugin.kernels.svdquant.layout import Codes, Layer
from vllm_loop_plugin.kernels.svdquant.linear import svdquant_linear
from vllm_loop_plugin.quantization.nunchaku.format import Scheme

gpu = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16
DTYPE = BF16 if HAS_GPU else FP16
KERNELS = pytest.mark.parametrize("kernel", [pytest.param("few", marks=gpu), "tiled", "dense"])
MODES = pytest.mark.parametrize(
    ("scheme", "bits"),
    [(Scheme.AWQ, 16), (Scheme.UNSIGNED_INT4, 4)]
    + [(scheme, bits) for scheme in (Scheme.INT4, Scheme.NVFP4) for bits in (16, 4)],
)


def limit(dtype):
    """Inputs, weights and outputs are each rounded about once."""
    return 0.8 * torch.finfo(dtype).eps


def multiply(kernel, x, weight, bits=16):
    weight = reference.cast(weight, x.dtype, x.device)
    weight = weight if bits == 4 else reference.without_shift(weight)
    packed, rounds = layout.pack(weight, x.dtype), bits == 4 and weight.offsets is None
    layer = layout.describe(packed, len(weight.codes), x.dtype, rounds, weight.is_unsigned)
    arguments = (pad(x, (0, layer.k - x.shape[1])), packed, layer, weight.bias)
    if kernel == "few":
        return few_tokens.multiply(*arguments)
    if kernel == "dense":
        return tiled.multiply_densely(*arguments, 2048)
    return tiled.multiply(*arguments, 32, tiled.Tiling(32, 2, split=min(layer.k // 128 + 1, 3)))


def inputs(tokens, k, dtype=DTYPE):
    return torch.randn(tokens, k, device=DEVICE, dtype=dtype)


def call(x, weight, packed, bits=16, is_hopper=True, batch_invariant=False):
    flags = (bits == 4, weight.is_unsigned, is_hopper, batch_invariant)
    return svdquant_linear(x, len(weight.codes), *packed, weight.bias, *flags)


@KERNELS
@pytest.mark.parametrize("name", VECTORS)
def test_kernels_meet_the_vectors(kernel, name):
    vector = Vector(name)
    x = vector.ref["x"].to(DEVICE, vector.dtype if HAS_GPU else FP16)
    assert distance(multiply(kernel, x, vector.weight()), vector.ref["y_a16"]) < limit(x.dtype)
    if "y_a4" in vector.ref and x.dtype == vector.dtype:
        y = multiply(kernel, x, vector.weight(), bits=4)
        assert distance(y, vector.ref["y_a4"]) < limit(x.dtype)


@KERNELS
@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.NVFP4, Scheme.AWQ])
def test_unit_vectors_read_back_every_weight(kernel, scheme):
    weight = random_weight(scheme, 200, 128, rank=0, dtype=DTYPE, bias=False, device=DEVICE)
    if scheme is Scheme.NVFP4:  # every finite E4M3 value: zero, subnormal and negative too
        bits = torch.randint(127, (200, 8)) + 128 * torch.randint(2, (200, 8))
        scales = bits.byte().view(torch.float8_e4m3fn).to(DEVICE)
        weight = dataclasses.replace(weight, scales=scales, factors=None)
    weight = dataclasses.replace(weight, smoothing=None)
    columns = multiply(kernel, torch.eye(128, device=DEVICE, dtype=DTYPE), weight)
    # The interpreter rounds twice where a GPU has a fused multiply-add.
    is_exact = HAS_GPU or (kernel, scheme) != ("tiled", Scheme.AWQ)
    assert distance(columns.T, reference.decode(weight).to(DTYPE)) <= (0 if is_exact else 1e-3)


@pytest.mark.parametrize("scheme", [Scheme.INT4, Scheme.UNSIGNED_INT4, Scheme.NVFP4])
def test_activations_are_rounded_exactly_as_the_reference_does(scheme):
    weight = random_weight(scheme, 8, 320, dtype=DTYPE, device=DEVICE)
    weight.smoothing[:64] = 1
    x = inputs(40, 320) * torch.logspace(-4, 3.3, 40, device=DEVICE, dtype=DTYPE)[:, None]
    x[0], x[1, :64] = 0, torch.arange(64) % 15 / 2  # many ties
    packed = layout.pack(weight, DTYPE)
    layer = layout.describe(packed, 8, DTYPE, True, weight.is_unsigned)
    z = ((x + reference.UNSIGNED_SHIFT * weight.is_unsigned).float() / weight.smoothing).to(DTYPE)
    expected = reference.round_activations(z, weight.is_fp4, weight.is_unsigned).to(DTYPE)
    assert tiled.prepare(x, packed, layer, 64)[:, :320].equal(expected)


@KERNELS
@MODES
@settings(max_examples=3)
@given(data=st.data())
def test_any_size(kernel, scheme, bits, data):
    sizes = (st.integers(1, 300), st.integers(30, 700), st.integers(0, 70), st.integers(8, 40))
    n, k, rank, tokens = data.draw(st.tuples(*sizes))
    weight, x = random_weight(scheme, n, k, rank, DTYPE, device=DEVICE), inputs(tokens, k)
    expected = reference.linear(x, weight, bits)
    assert distance(multiply(kernel, x, weight, bits), expected) < limit(DTYPE)


def test_a_weight_larger_than_the_scratch_buffer(monkeypatch):
    monkeypatch.setattr(tiled, "SCRATCH_BYTES", 128 * 128 * 2)
    weight, x = random_weight(Scheme.INT4, 300, 128, 16, DTYPE, device=DEVICE), inputs(3, 128)
    assert distance(multiply("dense", x, weight), reference.linear(x, weight)) < limit(DTYPE)


@gpu
@MODES
@pytest.mark.parametrize(
    ("n", "k", "rank", "dtype"),
    [(101, 2896, 96, BF16), (6144, 1024, 32, FP16), (40000, 4160, 16, BF16)],
)
def test_every_token_count(scheme, bits, n, k, rank, dtype):
    weight = random_weight(scheme, n, k, rank, dtype, device=DEVICE)
    packed = layout.pack(weight, dtype)
    for tokens in (1, 7, 8, 9, 16, 17, 32, 33, 64, 65, 300, 2049):
        x = inputs(tokens, k + 8, dtype)[:, 1 : k + 1]  # neither contiguous nor aligned
        error = distance(call(x, weight, packed, bits), reference.linear(x, weight, bits))
        assert error < limit(dtype), tokens
    assert call(x[:0], weight, packed, bits).shape == (0, n)


@gpu
@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("tokens", [4, 50, 100])
def test_a_chain_of_layers_compiled_and_in_a_cuda_graph(bits, tokens):
    """Each kernel starts early, and must still wait for its input and for its own branch."""
    weight = random_weight(Scheme.INT4, 2048, 2048, device=DEVICE)
    packed, x = layout.pack(weight, BF16), inputs(tokens, 2048)

    def chain(x, between=lambda: None):
        for _ in range(12):
            x = call(x, weight, packed, bits)
            between()
        return x

    compiled, graph = torch.compile(chain, fullgraph=True), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert y.isfinite().all()
        assert torch.equal(y, chain(x, torch.cuda.synchronize))


@gpu
@MODES
def test_batch_invariance(scheme, bits):
    weight, x = random_weight(scheme, 256, 2048, device=DEVICE), inputs(3000, 2048)
    packed = layout.pack(weight, BF16)
    alone, among_others = (call(rows, weight, packed, bits, False, True) for rows in (x[-1:], x))
    assert alone.equal(among_others[-1:])
    assert distance(among_others, reference.linear(x, weight, bits)) < limit(BF16)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(101, 2944, 96, Codes.SIGNED, True, BF16),
        Layer(12288, 4096, 0, Codes.WITH_OFFSETS, False, FP16),
        Layer(4096, 4096, 32, Codes.FP4, True, BF16, rounds=True),
    ],
)
def test_the_cuda_kernel_compiles_without_a_gpu(layer):
    schedule = few_tokens.schedule_for(layer, 32, 132)
    assert few_tokens.compile_variant(layer, schedule, 132)[:4] == b"\x7fELF"
    assert few_tokens.shared_bytes(layer, schedule) <= 226 * 1024
