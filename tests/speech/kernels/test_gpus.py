"""The speech kernels in Triton compile for consumer cards, and fit their shared memory."""

import pytest
import torch

from tests.support.triton_targets import resources_of_launches


@pytest.mark.full
@pytest.mark.parametrize("capability", [86, 89, 120])
def test_shared_memory(capability):
    needs = resources_of_launches(launch_all, capability)
    assert len(needs) == 4
    assert max(need.shared_bytes for need in needs) <= 99 * 1024


def launch_all(capability):
    from vllm_loop_plugin.speech.kernels.convolution.fused import Convolution, convolve
    from vllm_loop_plugin.speech.kernels.sampling.fused import Draws, draw
    from vllm_loop_plugin.speech.kernels.talker.attention import attend

    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype)

    for width in (768, 192):  # the largest tiles
        layer = Convolution(zeros(width, 7, width), zeros(width), 1, 6, torch.zeros(2, width))
        convolve(zeros(16, width), layer)
    norms = zeros(128), zeros(128), 1e-6
    attend(zeros(2, 4096), 0, zeros(2, 1, 8, 16, 128), torch.zeros(16, 128), norms)
    marks, codes = zeros(1, 3072, dtype=torch.int8), zeros(1, 9, 16, dtype=torch.int16)
    draws = Draws(zeros(1, dtype=torch.int64), torch.zeros(1, 2, 4), marks, codes)
    batch, frame = zeros(2, 1, dtype=torch.int32), zeros(1, 16, dtype=torch.int32)
    draw(zeros(1, 3072), 0, batch, draws, zeros(3072, 1024), frame, zeros(1, 1024))
