"""MiniCPM3's fused kernel against its reference, which the engine tests hold to transformers."""

import pytest
import torch

from tests.support import DEVICE, HAS_GPU
from vllm_loop_plugin.minicpm3.kernels import fused, reference

# Triton's interpreter has no products of BF16.
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16


@pytest.mark.parametrize("absorbs", [True, False])
@pytest.mark.parametrize(
    ("tokens", "cache_dtype"),
    [(1, DTYPE), (37, DTYPE), pytest.param(37, torch.float8_e4m3fn, marks=pytest.mark.gpu)],
)
@pytest.mark.smoke
def test_the_kernel_matches_its_reference(tokens, cache_dtype, absorbs):
    with torch.device(DEVICE):
        q = torch.randn(tokens, 3, 96, dtype=DTYPE)
        rows = torch.randn(tokens, 1056, dtype=DTYPE)[:, 768:]
        rows[:, :256] *= 2**-10  # small enough to feel the epsilon
        positions, slots = torch.randint(500, (tokens,)), torch.randperm(63)[:tokens] + 1
        slots[5::7] = -1
        keys = torch.randn(256, 3, 128, dtype=DTYPE)[..., :64].permute(1, 2, 0) / 8
        weights = torch.randn(500, 32, dtype=DTYPE), torch.randn(256, dtype=DTYPE)
        stored = torch.randn(4, 20, 288).to(cache_dtype)
        scale = torch.tensor(0.01)  # the largest values saturate FP8

    def run(kernel):
        cache = stored.clone()
        layer = reference.LayerTensors(*weights, 1e-6, cache[:, :16], scale)
        return *kernel.prepare(q, rows, positions, slots, layer, keys if absorbs else None), cache

    for got, expected in zip(run(fused), run(reference), strict=True):
        step = torch.finfo(got.dtype).eps
        torch.testing.assert_close(got.float(), expected.float(), rtol=step, atol=1e-3)
        assert (got.float() - expected.float()).norm() < 0.005 * expected.float().norm()
