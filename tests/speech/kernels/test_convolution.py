import pytest
import torch

from tests.support import DEVICE, HAS_GPU
from tests.support.requests import distance
from vllm_loop_plugin.speech.kernels.convolution import fused, reference

DTYPE = torch.bfloat16 if HAS_GPU else torch.float32  # the interpreter has no BF16


@pytest.mark.parametrize(
    ("outputs", "taps", "inputs", "dilation", "padding"),
    [(96, 7, 96, 9, 54), (192, 1, 192, 1, 0), (288, 2, 128, 1, 0), (3, 7, 24, 1, 6)],
)
@pytest.mark.smoke
def test_convolution_matches_its_reference(outputs, taps, inputs, dilation, padding):
    def random(*shape):
        return torch.randn(*shape, device=DEVICE).to(DTYPE)

    snake = random(2, outputs).float().exp()
    weight = random(outputs, taps, inputs) / (taps * inputs) ** 0.5
    layer = reference.Convolution(weight, random(outputs), dilation, padding, snake)
    given = random(150, inputs), layer, random(layer.output_length(150), outputs), True
    for got, expected in zip(fused.convolve(*given), reference.convolve(*given), strict=True):
        assert distance(got, expected) < (0.004 if HAS_GPU else 1e-5)
