"""Products in FP8, against an oracle that rounds by looking up the nearest E4M3 number."""

import pytest
import torch

from tests.kernels.w4.test_fp4 import BF16, DTYPES, inputs, make_weight, random_weight
from tests.support.fp8 import rounded_inputs, rounded_weight
from vllm_loop_plugin.kernels.fusion import silu_and_multiply
from vllm_loop_plugin.kernels.w4.fp4 import humming_layout
from vllm_loop_plugin.kernels.w4.fp4.linear import fp4_linear
from vllm_loop_plugin.kernels.w4.fp8 import many_tokens, reference

ON_GPU = [pytest.mark.gpu, pytest.mark.smoke]
KERNELS = pytest.mark.parametrize(
    "kernel", ["reference", *(pytest.param(name, marks=ON_GPU) for name in ("mid", "many"))]
)


def multiply(kernel, x, weight, bias=None, **options):
    if kernel == "reference":
        return reference.linear(x, weight, bias)
    exponents = reference.row_exponents(humming_layout.with_plain_scales(weight, x.dtype))
    tokens = max(len(x), {"mid": 65, "many": 4096}[kernel])
    rows = x.repeat(-(-tokens // len(x)), 1)[:tokens]
    packed = humming_layout.pack(weight, x.dtype)
    return fp4_linear(rows, *packed, bias, exponents, **options)[: len(x)]


def assert_rows_close(y, expected, limit=0.005):
    """FP8 tensor cores add with fewer bits than FP32 has. Unrounded, a row would be 0.03 off."""
    assert ((y - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


@KERNELS
@DTYPES
@pytest.mark.parametrize("group", [16, 32])
def test_unit_vectors_read_back_the_rounded_weights(kernel, dtype, group):
    weight, dense = random_weight(256, 288, group, factors=2.0**-3)
    y = multiply(kernel, torch.eye(288, device=dense.device, dtype=dtype), weight)
    torch.testing.assert_close(y.T, rounded_weight(weight, dense).to(dtype), rtol=0, atol=1e-7)


def test_mxfp4_is_exact_over_nine_octaves():
    scales = torch.randint(-15, -5, (64, 8)).float().exp2()
    weight, dense = make_weight(torch.randint(16, (64, 256)), scales, 1.0)
    values, row_scales = reference.round_weight(weight)
    assert torch.equal(values.double() * row_scales[:, None], dense)


@KERNELS
@pytest.mark.parametrize("group", [16, 32])
def test_the_scale_of_a_block_of_zeros_does_not_count(kernel, group):
    codes, scales = torch.randint(16, (256, 256)), torch.full((256, 256 // group), 2.0**-9)
    codes[:, :group], scales[:, 0], codes[7] = 0, 256.0, 0
    weight, dense = make_weight(codes, scales, 1.0)
    x = inputs(3, 256, BF16)
    assert_rows_close(multiply(kernel, x, weight), rounded_inputs(x) @ dense.T)


@KERNELS
@DTYPES
@pytest.mark.parametrize(("n", "k", "group"), [(1000, 1120, 32), (2304, 4112, 16)])
def test_each_token_and_each_shard_keeps_its_scale(kernel, dtype, n, k, group):
    weight, dense = random_weight(n, k, group, torch.tensor([1e-3] * 200 + [3e-3] * (n - 200)))
    x, bias = inputs(300, k, dtype), inputs(1, n, dtype)[0] / 16
    x[0], x[1], x[2, 5] = 0, x[1] / 1000, 300
    expected = rounded_inputs(x) @ rounded_weight(weight, dense).T + bias
    assert_rows_close(multiply(kernel, x, weight, bias), expected)


@pytest.mark.gpu
@pytest.mark.smoke
def test_a_gate_at_every_size_and_few_tokens_stay_exact(monkeypatch):
    monkeypatch.setattr(many_tokens, "SCRATCH_BYTES", 512 * 1024)
    weight, dense = random_weight(1152, 1024, 16, factors=1e-4)
    packed = humming_layout.pack(weight, BF16)
    exponents = reference.row_exponents(weight)
    for tokens in (1, 64, 65, 128, 200, 513, 1024, 3000):
        x = inputs(tokens, 1024, BF16)
        both = rounded_inputs(x) @ rounded_weight(weight, dense).T
        expected = silu_and_multiply(both if tokens > 64 else x.double() @ dense.T)
        assert_rows_close(fp4_linear(x, *packed, None, exponents, gated=True), expected, 0.012)
