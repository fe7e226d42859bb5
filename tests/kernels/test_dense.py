"""The BF16 linear layers against their reference, at MiniCPM3's sizes and at the Talker's."""

import pytest
import torch

from tests.support import DEVICE, HAS_GPU
from tests.support.chains import replayed_chain
from vllm_loop_plugin.kernels.dense import few_tokens, reference, streaming
from vllm_loop_plugin.kernels.dense.linear import normed_linear, scaled_linear
from vllm_loop_plugin.kernels.fusion import Fusion
from vllm_loop_plugin.kernels.runtime.card import card_of

# A CPU runs only the Triton kernels, whose interpreter has no BF16 arithmetic.
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
TOKENS = pytest.mark.parametrize(
    "tokens", [5, *(pytest.param(n, marks=pytest.mark.gpu) for n in (1, 3, 4, 700))]
)


def draw(*shape):
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def assert_close(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert ((got - expected).float().norm(dim=1) < 0.008 * expected.float().norm(dim=1)).all()


@TOKENS
@pytest.mark.parametrize(("n", "k"), [(24, 32), (328, 6400)])
@pytest.mark.smoke
def test_scaled_linear(tokens, n, k):
    x, weight = draw(tokens, k), draw(n, k)
    assert_close(scaled_linear(x, weight, 0.178), reference.linear(x, weight, Fusion(scale=0.178)))


@TOKENS
@pytest.mark.parametrize(
    ("n", "k", "adds", "gated"),
    [
        (1056, 2560, True, False),
        (72, 768, False, False),
        (2096, 2560, True, True),
        (816, 3200, True, True),
    ],
)
@pytest.mark.smoke
def test_normed_linear(tokens, n, k, adds, gated):
    # Small enough to feel the epsilon.
    x, residual = (draw(tokens, k + 288) / 256)[:, :k], draw(tokens, k) / 256 if adds else None
    norm, weight = (draw(k), 1e-5), draw(n, k) / k**0.5
    y, total = normed_linear(x, residual, *norm, weight, gated=gated)
    fusion = Fusion(norm=norm, input_residual=residual, input_sum=draw(tokens, k), gated=gated)
    assert_close(y, reference.linear(x, weight, fusion))
    assert not adds or torch.equal(total, x + residual)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k", "normed", "gated", "dtype"),
    [
        (4096, 1024, True, False, None),
        (1024, 2048, False, False, None),
        (3072, 1024, True, True, None),
        (1024, 3072, False, False, None),
        (2048, 1024, True, False, torch.float32),
        (8, 128, True, False, torch.float32),
    ],
)
@pytest.mark.smoke
def test_the_talkers_layers(n, k, normed, gated, dtype):
    if not card_of(torch.device(DEVICE)).is_tuned:
        pytest.skip("needs Hopper")
    weight, norm = draw(n * (1 + gated), k) / k**0.5, (1 + 0.3 * draw(k), 0.5) if normed else None
    for tokens in (1, 3, 8, 9, 16, 37, few_tokens.MOST_TOKENS):
        fusion = Fusion(norm=norm, gated=gated, output_residual=None if normed else draw(tokens, n))
        given = draw(tokens, k), weight, fusion, dtype
        assert_close(few_tokens.linear(*given), reference.linear(*given))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.smoke
def test_a_chain_of_layers_compiled_and_in_a_cuda_graph(tokens):
    """Each kernel starts early, and must still wait for its input."""
    norm, gate_up, down = draw(2560), draw(2048, 2560) / 50, draw(2560, 1024) / 32

    def mlp(x):
        inner, total = normed_linear(x, x, norm, 1e-5, gate_up, gated=True)
        return scaled_linear(inner, down, 0.5) + total / 4

    for y, awaited in replayed_chain(mlp, draw(tokens, 2560), rounds=5):
        assert torch.equal(y, awaited)


def test_too_many_tokens_for_long_rows_are_refused():
    with pytest.raises(ValueError, match="at most 4 tokens here, not 5"):
        few_tokens.linear(draw(5, 6400), draw(8, 6400))


@pytest.mark.gpu
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("rows", "k", "gated", "dtype"),
    [
        (24576, 4096, True, torch.bfloat16),
        (4096, 12288, False, torch.bfloat16),
        (12288 // 8, 4096, False, torch.bfloat16),  # one of eight ranks
        (4096, 12288 // 8, False, torch.bfloat16),
        (40016, 320, False, torch.bfloat16),  # many waves; some warps and tiles have no work
        (2160, 5280, True, torch.bfloat16),  # as in Huginn, rows end within a warp's step
        (48, 8, False, torch.bfloat16),
        (2160, 576, True, torch.float16),
    ],
)
def test_streaming(rows, k, gated, dtype):
    weight = (draw(rows, k) / k**0.5).to(dtype)
    for tokens in (*range(1, 10), streaming.VARIANTS[-1]):
        x, added = draw(tokens, k).to(dtype), draw(tokens, rows // 2).to(dtype)
        fusion = Fusion(gated=True, scale=3, output_residual=added) if gated else Fusion()
        assert_close(streaming.linear(x, weight, fusion), reference.linear(x, weight, fusion))
