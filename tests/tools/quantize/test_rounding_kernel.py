import pytest
import torch

from tests.support import DEVICE
from vllm_loop_plugin.kernels.w4.svdquant.reference import round_to_e2m1
from vllm_loop_plugin.tools.quantize.rounding.kernels import fused, reference

KINDS = ["int4", "zero points", "fp4"]


def arguments(kind, lanes):
    group = 16 if kind == "fp4" else 64
    zero_points = torch.randint(0, 16, (lanes,), device=DEVICE).float()
    return (
        4 * torch.randn(group, lanes, device=DEVICE),
        torch.randn(group, group, device=DEVICE) / 8,
        torch.rand(group, device=DEVICE),
        zero_points if kind == "zero points" else None,
        kind == "fp4",
    )


@pytest.mark.parametrize("lanes", [1, 77])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.smoke
def test_the_kernel_matches_the_reference(kind, lanes):
    args = arguments(kind, lanes)
    rounded, losses = fused.round_sequentially(*args)
    expected, expected_losses = reference.round_sequentially(*args)
    agrees = (rounded == expected).all(0)
    assert agrees.sum() >= lanes - lanes // 64  # a near tie changes the rest of its lane
    torch.testing.assert_close(losses[agrees], expected_losses[agrees], rtol=1e-4, atol=0)


@pytest.mark.parametrize("module", [reference, fused])
@pytest.mark.parametrize("kind", KINDS)
def test_without_feedback_it_rounds_to_the_nearest_and_ties_to_even(kind, module):
    levels, coeffs, costs, zero_points, is_fp4 = arguments(kind, 81)
    levels[0] = torch.arange(-40, 41) / 4
    lowest = -8 if zero_points is None else -zero_points
    expected = round_to_e2m1(levels) if is_fp4 else levels.round().clamp(lowest, lowest + 15)
    loss = costs @ (levels - expected).square()
    rounded, losses = module.round_sequentially(levels, 0 * coeffs, costs, zero_points, is_fp4)
    assert rounded.equal(expected)
    torch.testing.assert_close(losses, loss)
