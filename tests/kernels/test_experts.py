"""The expert kernels without a layer. `tests/quantization/test_experts.py` runs each back end."""

import pytest
import torch

from tests.support import DEVICE
from vllm_loop_plugin.kernels.experts import few_tokens, glue
from vllm_loop_plugin.kernels.experts.reference import Activation, Experts, Projection, Routing
from vllm_loop_plugin.kernels.fp4.cuda_source import Shape


def test_glue_skips_padding_and_the_rows_of_absent_experts():
    with torch.device(DEVICE):
        gate_up = Projection(None, None, torch.rand(2, 2) + 1, torch.randn(2, 80))
        down = Projection(None, None, torch.rand(2, 1) + 1, torch.randn(2, 24))
        ids, local_ids = torch.tensor([[2, 1], [-1, 0]]), torch.tensor([1, -1, 0])
        routing = Routing(ids.int(), torch.rand(2, 2), local_ids.int())
        products, inner = torch.full((4, 128), torch.nan), torch.full((4, 64), torch.nan)
        products[[0, 3], :80] = 3 * torch.randn(2, 80)  # of local experts 0 and 1
    experts = Experts(gate_up, down, Activation(1.7, 0.1, 1.0, 4.0), 24, 40, 32)

    glue.activate(products, experts, routing, inner)
    both = products[[0, 3], :80] * gate_up.factors.repeat(1, 40) + gate_up.bias
    torch.testing.assert_close(inner[[0, 3], :40], experts.activation(both[:, ::2], both[:, 1::2]))
    assert not inner[:, 40:].any()
    outputs = products[[0, 3], :24] * down.factors + down.bias
    expected = routing.weights.diagonal()[:, None] * outputs
    torch.testing.assert_close(glue.weighted_sum(products, experts, routing), expected)


@pytest.mark.parametrize("is_down", [False, True])
@pytest.mark.parametrize(("group", "dtype"), [(16, torch.float16), (32, torch.bfloat16)], ids=str)
def test_the_kernel_compiles_without_a_gpu(group, dtype, is_down):
    assert few_tokens.compile_kernel(Shape(2880, 2880, group, dtype), 10, is_down)[:4] == b"\x7fELF"
