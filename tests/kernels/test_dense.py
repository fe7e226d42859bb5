"""The fused 16-bit linear layers against their reference."""

import pytest
import torch

from tests.support import DEVICE, HAS_GPU
from vllm_loop_plugin.kernels.dense import few_tokens, fused, reference

# A CPU runs only the Triton kernels, whose interpreter has no BF16 arithmetic.
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
TOKENS = pytest.mark.parametrize(
    "tokens", [5, *(pytest.param(n, marks=pytest.mark.gpu) for n in (1, 3, 4, 700))]
)


def draw(*shape):
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def assert_close(got, expected):
    assert ((got - expected).float().norm(dim=1) < 0.008 * expected.float().norm(dim=1)).all()


@TOKENS
@pytest.mark.parametrize(("n", "k"), [(24, 32), (328, 6400)])
@pytest.mark.smoke
def test_scaled_linear(tokens, n, k):
    arguments = draw(tokens, k), draw(n, k), 0.178
    assert_close(fused.scaled_linear(*arguments), reference.scaled_linear(*arguments))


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
    arguments = x, residual, draw(k), 1e-5, draw(n, k) / k**0.5, gated
    (y, total), expected = fused.normed_linear(*arguments), reference.normed_linear(*arguments)
    assert_close(y, expected[0])
    assert torch.equal(total, expected[1])


@pytest.mark.parametrize("case", [(6400, 2560, True, True), (2560, 6400, False, False)])
def test_the_few_token_kernel_compiles_without_a_gpu(case):
    assert few_tokens.compile_kernel(*case)[:4] == b"\x7fELF"
