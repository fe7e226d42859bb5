import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import DEVICE
from tests.support.quantizer import plain_int4
from vllm_loop_plugin.kernels.w4.svdquant.reference import decode, dequantize
from vllm_loop_plugin.quantization.svdquant.format import Scheme
from vllm_loop_plugin.quantization.svdquant.tensors import pack, unpack
from vllm_loop_plugin.tools.quantize.rounding import svdquant
from vllm_loop_plugin.tools.quantize.rounding.awq import fit_awq
from vllm_loop_plugin.tools.quantize.rounding.feedback import Feedback, damped, round_with_feedback
from vllm_loop_plugin.tools.quantize.rounding.grids import Int4
from vllm_loop_plugin.tools.quantize.rounding.svdquant import fit_svdquant

BF16 = torch.bfloat16


def layer(n, k):
    """A weight, and the Hessian of inputs that are correlated and of unequal size."""
    torch.manual_seed(n * k)
    x = torch.randn(2 * k, k) @ (torch.randn(k, k) / torch.arange(1, k + 1)[:, None] ** 0.5)
    x *= torch.randn(k).exp()
    return (torch.randn(n, k) / 50).to(DEVICE), (x.T @ x / len(x)).to(DEVICE)


def loss(matrix, approximation, hessian):
    error = matrix - approximation
    return float((error @ hessian * error).sum())


def test_feedback_gives_the_codes_of_textbook_gptq():
    matrix, hessian = layer(24, 330)
    hessian, smoothing = damped(hessian), torch.rand(330, device=DEVICE) + 0.5
    feedback = Feedback.of(hessian, hessian.diagonal(), 64)
    weight = round_with_feedback(matrix, smoothing, feedback, Int4(BF16), is_thorough=True)

    # Optimal brain surgery, one input at a time, with the same order and scales.
    left, codes = (matrix * smoothing).double(), torch.zeros_like(weight.codes)
    inverse = torch.linalg.inv((hessian / smoothing / smoothing[:, None]).double())
    for k in feedback.order[feedback.order < 330].tolist():
        scales = weight.scales[:, k // 64].double()
        codes[:, k] = (left[:, k] / scales).round().clamp(-8, 7)
        left -= torch.outer(left[:, k] - codes[:, k] * scales, inverse[k] / inverse[k, k])
        inverse -= torch.outer(inverse[:, k], inverse[k] / inverse[k, k])
    # A tie that FP32 breaks the other way changes the rest of its row.
    assert (codes == weight.codes).all(1).sum() >= 23


def test_the_correction_is_close_to_the_exact_weighted_svd():
    matrix, hessian = layer(96, 128)
    down, reported = svdquant._best_down(matrix, hessian, 16)
    up = svdquant._best_up(matrix, down, down @ hessian)
    whitened = matrix.double() @ torch.linalg.cholesky(hessian.double())
    least = float(torch.linalg.svdvals(whitened)[16:].square().sum())
    assert loss(matrix, up @ down, hessian) == pytest.approx(least, rel=0.01)
    assert reported == pytest.approx(least, rel=0.01)


@pytest.mark.parametrize("is_fp4", [False, True])
def test_smoothing_and_the_correction_each_lower_the_loss(is_fp4, monkeypatch):
    matrix, hessian = layer(128, 256)

    def loss_at(rank):
        return loss(matrix, dequantize(fit_svdquant(matrix, hessian, rank, is_fp4, BF16)), hessian)

    whole, no_correction = loss_at(32), loss_at(0)
    monkeypatch.setattr(svdquant, "search_smoothing", lambda _, sizes, *rest: sizes**0)
    neither = loss_at(0)
    assert whole < 0.7 * no_correction
    assert no_correction < neither
    assert neither < 0.7 * loss(matrix, plain_int4(matrix), hessian)


def test_more_rounds_lower_the_loss(monkeypatch):
    matrix, hessian = layer(256, 256)
    iterated = dequantize(fit_svdquant(matrix, hessian, 32, False, BF16))
    monkeypatch.setattr(svdquant, "MAX_ROUNDS", 0)
    once = dequantize(fit_svdquant(matrix, hessian, 32, False, BF16))
    assert loss(matrix, iterated, damped(hessian)) < loss(matrix, once, damped(hessian))


@settings(max_examples=60)
@given(
    n=st.integers(1, 70),
    k=st.integers(1, 200),
    rank=st.sampled_from([0, 1, 20, 32]),
    scheme=st.sampled_from([Scheme.INT4, Scheme.NVFP4, Scheme.SMOOTHED_AWQ]),
    dtype=st.sampled_from([BF16, torch.float16]),
    oddity=st.sampled_from(["", "zero", "dead inputs", "no inputs", "one input", "massive"]),
)
def test_any_layer_survives_the_format_and_stays_close(n, k, rank, scheme, dtype, oddity):
    if scheme is Scheme.SMOOTHED_AWQ:
        n, k, rank = n + -n % 4, k + -k % 64, 0
    matrix, hessian = layer(n, k)
    if oddity == "zero":
        matrix[:, : k // 2 + 1] = matrix[::2] = 0
    elif oddity == "dead inputs":
        hessian[::3] = hessian[:, ::3] = 0
    elif oddity == "no inputs":
        hessian *= 0
    elif oddity == "one input":
        hessian = torch.outer(hessian[0], hessian[0])
    elif oddity == "massive":
        hessian[0, 0] *= 1e8
    if scheme is Scheme.SMOOTHED_AWQ:
        weight = fit_awq(matrix, hessian, dtype)
    else:
        weight = fit_svdquant(matrix, hessian, rank, scheme is Scheme.NVFP4, dtype)
    stored = unpack(pack(weight), scheme, n, k, rank)
    assert decode(stored).equal(decode(weight))
    if oddity != "massive":  # so inputs that calibration never saw are served too
        assert (dequantize(stored) - matrix).norm() <= 0.4 * matrix.norm() + 1e-5
    typical = float(n * matrix.square().mean() * hessian.trace())
    assert loss(matrix, dequantize(stored), hessian) <= 0.05 * typical + 1e-9
