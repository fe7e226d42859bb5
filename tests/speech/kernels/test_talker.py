"""The kernels against their references, which the Talker's tests compare with transformers."""

import pytest
import torch

from tests.support import DEVICE, HAS_GPU
from vllm_loop_plugin.speech.kernels.talker import attention, experts, reference

DTYPE = torch.bfloat16 if HAS_GPU else torch.float32  # the interpreter has no BF16


def _random(*shape, scale=1.0):
    return (scale * torch.randn(*shape, device=DEVICE)).to(DTYPE)


def _matrix(*shape):
    return _random(*shape, scale=shape[-1] ** -0.5)


def _assert_close(got, expected):
    assert got.dtype == expected.dtype
    errors = (got - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < (0.008 if HAS_GPU else 1e-5)


def _angles(positions, width):
    angles = 3 * torch.randn(positions, width // 2, device=DEVICE)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _head_norms(width):
    return 1 + _random(width, scale=0.3), 1 + _random(width, scale=0.3), 0.01


@pytest.mark.parametrize(
    ("requests", "heads", "kv_heads", "width"), [(3, 4, 2, 128), (1, 2, 2, 64)]
)
@pytest.mark.smoke
def test_attention_within_a_frame(requests, heads, kv_heads, width):
    shared = _angles(16, width), _head_norms(width)
    ours, expected = _random(2, 2, requests, kv_heads, 16, width).fill_(torch.nan)
    for start, count in [(0, 2), *((position, 1) for position in range(2, 16))]:
        qkv = _random(count * requests, (heads + 2 * kv_heads) * width)
        got = attention.attend(qkv, start, ours, *shared)
        _assert_close(got, reference.attend(qkv, start, expected, *shared))
    _assert_close(ours, expected)


@pytest.mark.parametrize(("width", "sections"), [(128, [24, 20, 20]), (64, [16, 10, 6])])
@pytest.mark.smoke
def test_rope_by_three_axes(width, sections):
    positions = torch.randint(50, (3, 9), device=DEVICE)[:, :5]
    angles = _angles(50, width).to(DTYPE)
    given = _random(5, 8 * width), 2, positions, sections, angles, _head_norms(width)
    _assert_close(attention.apply_rope(*given), reference.apply_rope(*given))


@pytest.mark.parametrize(
    ("rows", "count", "hidden", "inner", "top_k", "shared"),
    [(2, 8, 32, 48, 3, 96), pytest.param(7, 128, 1024, 384, 6, 768, marks=pytest.mark.gpu)],
)
@pytest.mark.smoke
def test_experts(rows, count, hidden, inner, top_k, shared):
    routed = _matrix(count, 2 * inner, hidden), _matrix(count, hidden, inner)
    own = _matrix(2 * shared, hidden), _matrix(hidden, shared), _matrix(1, hidden)
    weights = reference.Experts(*routed, *own, top_k)
    logits = torch.randn(rows, count, device=DEVICE)
    logits[0] -= 10
    given = _random(rows, hidden, scale=0.1), (1 + _random(hidden, scale=0.3), 0.001), logits
    assert experts.fits(weights)
    _assert_close(experts.experts(*given, weights), reference.experts(*given, weights))
