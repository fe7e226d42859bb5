"""The residual addition with its norms. The goldens of the looped families check the reference."""

import itertools

import pytest
import torch

from vllm_loop_plugin.kernels.residual import reference
from vllm_loop_plugin.kernels.residual.reference import Addition

pytestmark = [pytest.mark.gpu, pytest.mark.smoke]


@pytest.mark.parametrize(("tokens", "size", "dtype"), [(3, 5280, "bfloat16"), (70, 128, "float16")])
def test_every_choice_of_parts(tokens, size, dtype):
    from vllm_loop_plugin.kernels.residual import fused

    def draw(*shape):
        return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))

    branch = 3 * draw(tokens, 2 * size)
    parts = [draw(tokens, size), *((draw(size), eps) for eps in (0.5, 1.0, 2.0))]
    for *own, norm in itertools.product(*((None, part) for part in parts)):
        addition = Addition(branch[:, size:], *own)
        got = fused.add_and_norm(addition, norm, starts_next=tokens < 8)
        pairs = zip(got, reference.add_and_norm(addition, norm), strict=True)
        assert all((a - b).float().norm() <= 0.003 * b.float().norm() for a, b in pairs)
