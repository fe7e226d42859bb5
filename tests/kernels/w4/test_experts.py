"""The expert kernels without a layer. `quantization/fp4/test_experts.py` runs each back end."""

import copy

import pytest
import torch

from tests.support import DEVICE
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.w4.experts import few_tokens, glue, reference
from vllm_loop_plugin.kernels.w4.experts.reference import Activation, Experts, Projection, Routing
from vllm_loop_plugin.kernels.w4.experts.slabs import pack_in_slabs
from vllm_loop_plugin.kernels.w4.shape import Shape


@pytest.mark.smoke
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
    program, _ = few_tokens.variant(Shape(2880, 2880, group, dtype), 10, Card(90), is_down=is_down)
    assert program.compile()[:4] == b"\x7fELF"


@pytest.mark.parametrize("padding", [0, 4])
def test_packing_in_slabs_is_packing_at_once(padding):
    def pack(projection):
        codes = torch.nn.functional.pad(projection.codes.mT.contiguous(), (0, padding))
        common = projection.factors.amin(1)
        return [projection._replace(codes=codes.view(torch.int32), common_factors=common)]

    codes = torch.randint(256, (37, 8, 6), dtype=torch.uint8)
    whole = reference.Projection(codes, codes[..., :2].clone(), torch.rand(37, 2), None)
    expected, address = pack(copy.deepcopy(whole)), codes.data_ptr()
    packed = pack_in_slabs(pack, whole)
    torch.testing.assert_close(packed, expected, rtol=0, atol=0)
    assert (packed[0].codes.data_ptr() == address) == (padding == 0)
    assert codes.numel() == 0
