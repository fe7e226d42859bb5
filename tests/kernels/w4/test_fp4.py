"""The FP4 product. Hard inputs run on the reference everywhere, and on each kernel on a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DEVICE
from tests.support.chains import replayed_chain
from tests.support.quantize import E2M1, E4M3
from vllm_loop_plugin.kernels.fusion import NO_FUSION, silu_and_multiply
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.w4.fp4 import (
    few_tokens,
    humming_layout,
    linear,
    many_tokens,
    reference,
)
from vllm_loop_plugin.kernels.w4.fp4.linear import fp4_linear
from vllm_loop_plugin.kernels.w4.fp4.reference import Fp4Weight
from vllm_loop_plugin.kernels.w4.shape import Shape

gpu = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16
KERNELS = pytest.mark.parametrize(
    "kernel",
    ["reference", *(pytest.param(name, marks=gpu) for name in ("few", "mid", "humming", "many"))],
)
DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def make_weight(codes, scales, factors):
    """From codes [N, K], and scales [N, K / group] as numbers. Also returns the FP64 values."""
    group = codes.shape[1] // scales.shape[1]
    bits = scales.to(E4M3).view(torch.uint8) if group == 16 else (scales.log2() + 127).byte()
    factors = torch.as_tensor(factors).expand(len(codes)).contiguous()
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    values = E2M1.double()[codes % 8] * (1 - 2 * (codes // 8))
    dense = values * scales.double().repeat_interleave(group, 1) * factors.double()[:, None]
    return Fp4Weight(*(t.to(DEVICE) for t in (packed, bits, factors))), dense.to(DEVICE)


def random_weight(n, k, group, factors=0.01):
    if group == 16:  # every finite E4M3 value: zero, subnormal and negative too
        bits = torch.randint(127, (n, k // 16)) + 128 * torch.randint(2, (n, k // 16))
        scales = bits.byte().view(E4M3).float()
    else:
        scales = torch.randint(-20, 6, (n, k // 32)).float().exp2()
    return make_weight(torch.randint(16, (n, k)), scales, factors)


def multiply(kernel, x, weight, bias=None):
    if kernel == "reference":
        return reference.linear(x, weight, bias)
    packed = humming_layout.pack(weight, x.dtype)
    tokens = {"mid": 100, "many": 2048}.get(kernel, len(x))
    options = {"own_tokens": 0} if kernel == "humming" else {}
    return fp4_linear(x.repeat(tokens, 1)[:tokens], *packed, bias, **options)[: len(x)]


def assert_rounded_product(y, x, dense, bias=0.0):
    """Each output on its own, so that a large row cannot hide a small one."""
    exact = x.double() @ dense.T + bias
    assert (y.shape, y.dtype) == (exact.shape, x.dtype)
    typical = (x.double().square() @ dense.square().T).sqrt() + exact.abs()
    assert ((y - exact).abs() <= 3 * torch.finfo(x.dtype).eps * typical + 1e-7).all()


def inputs(tokens, k, dtype):
    return torch.randn(tokens, k, device=DEVICE, dtype=dtype)


@KERNELS
@DTYPES
@pytest.mark.parametrize("group", [16, 32])
def test_unit_vectors_read_back_every_weight_exactly(kernel, dtype, group):
    weight, dense = random_weight(256, 256, group, factors=2.0**-3)
    identity = torch.eye(256, device=DEVICE, dtype=dtype)
    columns = torch.cat([multiply(kernel, rows, weight) for rows in identity.split(32)])
    assert torch.equal(columns.T, dense.to(dtype))


@KERNELS
@DTYPES
def test_large_scales_do_not_overflow_before_the_global_scale(kernel, dtype):
    weight, dense = make_weight(torch.full((256, 256), 7), torch.full((256, 16), 448.0), 1e-4)
    x = 1 + 0.01 * inputs(3, 256, dtype)
    assert_rounded_product(multiply(kernel, x, weight), x, dense)


@KERNELS
@DTYPES
def test_subnormal_scales_survive_beside_a_row_at_448(kernel, dtype):
    scales = torch.randint(1, 9, (256, 16)) * 2.0**-9
    x = inputs(3, 256, dtype) / 8
    for first_row in (2.0**-9, 448.0):
        scales[0] = first_row
        weight, dense = make_weight(torch.randint(16, (256, 256)), scales, 1.0)
        assert_rounded_product(multiply(kernel, x, weight), x, dense)


@KERNELS
@DTYPES
@pytest.mark.smoke
def test_each_shard_keeps_its_global_scale(kernel, dtype):
    factors = torch.tensor([2.14e-3] * 128 + [1e-3] * 64 + [0.0] * 32 + [1.5e-3] * 32)
    weight, dense = random_weight(256, 256, 16, factors)
    x, bias = inputs(5, 256, dtype), inputs(1, 256, dtype)[0] / 16
    assert_rounded_product(multiply(kernel, x, weight, bias), x, dense, bias)


@KERNELS
@pytest.mark.parametrize(("dtype", "exponent"), [(BF16, 40), (BF16, -100), (FP16, -30)], ids=str)
def test_mxfp4_scales_outside_the_dtype(kernel, dtype, exponent):
    scales = (exponent + torch.randint(8, (256, 8))).float().exp2()
    weight, dense = make_weight(torch.randint(16, (256, 256)), scales, 1.0)
    x = inputs(3, 256, dtype) * (4096 if dtype == FP16 else 2.0**-exponent)
    assert_rounded_product(multiply(kernel, x, weight), x, dense)


def test_mxfp4_scales_that_fp16_cannot_span_are_not_rounded():
    weight, _ = make_weight(torch.full((2, 32), 1), torch.tensor([[1.0], [2.0**-30]]), 1.0)
    with pytest.raises(humming_layout.ScalesOutOfRangeError, match=r"2\^-30 to 2\^0"):
        humming_layout.pack(weight, FP16)


@gpu
@pytest.mark.parametrize(
    ("n", "k", "group"),
    [
        (1, 16, 16),
        (101, 2896, 16),
        (576, 1568, 32),
        pytest.param(1000, 1120, 32, marks=pytest.mark.smoke),
        (6144, 1024, 16),
        (10000, 1120, 32),
        (40000, 320, 16),
    ],
)
def test_any_size_and_every_token_count(n, k, group):
    weight, dense = random_weight(n, k, group)
    packed, bias = humming_layout.pack(weight, BF16), inputs(1, n, BF16)[0] / 1024
    for tokens in (0, 1, 2, 7, 8, 9, 16, 17, 31, 32, 33, 50, 64, 65, 129, 250, 700, 2047, 2049):
        x = inputs(tokens, k + 8, BF16)[:, 1 : k + 1]  # neither contiguous nor aligned
        assert_rounded_product(fp4_linear(x, *packed, bias), x, dense, bias)


@gpu
@pytest.mark.smoke
@DTYPES
@pytest.mark.parametrize(("n", "k"), [(128, 4096), (1152, 1056), (24576, 512)])
def test_a_gate_at_every_size(n, k, dtype):
    weight, dense = random_weight(n, k, 16, factors=0.004 / k**0.5)
    packed = humming_layout.pack(weight, dtype)
    for tokens in (3, 32, 33, 64, 100, 256, 1000, 2048):
        x = inputs(tokens, k, dtype)
        expected = silu_and_multiply(x.double() @ dense.T)
        error = fp4_linear(x, *packed, None, gated=True) - expected
        assert (error.norm(dim=1) < 2 * torch.finfo(dtype).eps * expected.norm(dim=1)).all(), tokens


@gpu
def test_a_weight_larger_than_the_scratch_buffer(monkeypatch):
    monkeypatch.setattr(many_tokens, "SCRATCH_BYTES", 256 * 256 * 2)
    weight, dense = random_weight(700, 256, 16, torch.tensor([1e-3] * 300 + [3e-3] * 400))
    x = inputs(3, 256, BF16)
    assert_rounded_product(multiply("many", x, weight), x, dense)


@gpu
@pytest.mark.parametrize(
    ("size", "tokens", "one_block_per_sm"), [(2048, 4, False), (4096, 4, True), (4096, 64, False)]
)
@pytest.mark.smoke
def test_a_chain_of_layers_compiled_and_in_a_cuda_graph(size, tokens, one_block_per_sm):
    """Each kernel starts early, and must still wait for its input."""
    weight, _ = random_weight(size, size, 16, factors=6e-5)
    packed, x = humming_layout.pack(weight, BF16), inputs(tokens, size, BF16)
    for y, awaited in replayed_chain(
        lambda x: fp4_linear(x, *packed, None, one_block_per_sm=one_block_per_sm), x, rounds=5
    ):
        assert y.any()
        assert torch.equal(y, awaited)


@gpu
def test_batch_invariance():
    packed = humming_layout.pack(random_weight(256, 2048, 16)[0], BF16)
    x = inputs(300, 2048, BF16)
    options = {"own_tokens": 0, "batch_invariant": True}
    among_others = fp4_linear(x, *packed, None, **options)
    assert torch.equal(fp4_linear(x[:1], *packed, None, **options), among_others[:1])


@gpu
@pytest.mark.smoke
def test_another_layout_is_noticed(monkeypatch):
    check, arguments = linear.find_fault.__wrapped__, (16, BF16, torch.device("cuda", 0))
    assert check(*arguments) is None

    def other_layout(*arguments):
        packed = humming_layout.pack(*arguments)
        return packed._replace(codes=packed.codes.roll(1, 1))

    monkeypatch.setattr(linear, "pack", other_layout)
    assert "another layout" in check(*arguments)


@given(
    n=st.integers(1, 300_000),
    blocks=st.integers(1, 2000),
    tokens=st.sampled_from(few_tokens.VARIANTS),
    sms=st.sampled_from([16, 78, 114, 132]),
)
def test_every_schedule_covers_its_layer_and_fits_hopper(n, blocks, tokens, sms):
    shape = Shape(n, 16 * blocks, 16, BF16)
    schedule = few_tokens.choose_schedule(shape, tokens, Card(90, sms))
    assert schedule.blocks(shape) * 64 * schedule.warps_n >= n * schedule.split
    assert schedule.shared_bytes(shape) <= 227 * 1024
    assert 16 * schedule.warps_n % schedule.split == 0


@DTYPES
@pytest.mark.parametrize(("n", "k", "group"), [(1, 16, 16), (101, 2896, 16), (12288, 4096, 32)])
def test_the_kernel_compiles_without_a_gpu(n, k, group, dtype):
    shape = Shape(n, k, group, dtype)
    card = Card(90, 132)
    gemm, _ = few_tokens.variant(shape, 32, NO_FUSION.defines(), card, one_block_per_sm=False)
    assert gemm.compile()[:4] == many_tokens.decoder(shape, card).compile()[:4] == b"\x7fELF"
