"""The kernels as they are built for other GPUs, run on Hopper against their references."""

from unittest import mock

import pytest
import torch

from tests.families.sensenova.kernels import test_deltanet
from tests.kernels.w4 import test_fp4
from tests.support import HAS_GPU
from tests.support.other_cards import CARDS, always_faster, as_card
from vllm_loop_plugin.families.sensenova.kernels.routing import cases as routing
from vllm_loop_plugin.kernels.fusion import GATED, silu_and_multiply
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.w4.experts import few_tokens as experts
from vllm_loop_plugin.kernels.w4.fp4 import blackwell_layout, few_tokens, humming_layout
from vllm_loop_plugin.kernels.w4.shape import Shape
from vllm_loop_plugin.quantization.fp4 import doctor as fp4_doctor
from vllm_loop_plugin.quantization.svdquant import doctor as svdquant_doctor

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.smoke,
    pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="Hopper"),
]
BF16, FP16, DEVICE = torch.bfloat16, torch.float16, torch.device("cuda", 0)
BLACKWELLS = [name for name, card in CARDS.items() if card.has("fp4")]


@pytest.fixture
def card(request):
    with as_card(request.param), always_faster():
        yield CARDS[request.param]


def on(names):
    return pytest.mark.parametrize("card", names, indirect=True)


def assert_few_tokens(tensors, shape, dense):
    for tokens in (1, 8, 11, 32):
        x = test_fp4.inputs(tokens, shape.k, shape.dtype)
        bias = test_fp4.inputs(1, shape.n, shape.dtype)[0] / 16
        y = few_tokens.multiply(x, tensors, shape, bias, one_block_per_sm=True)
        test_fp4.assert_rounded_product(y, x, dense, bias)
    expected = silu_and_multiply(x.double() @ dense.T)
    error = few_tokens.multiply(x, tensors, shape, None, GATED) - expected
    assert error.norm() < torch.finfo(shape.dtype).eps * expected.norm()


def assert_passes(cases):
    verdict = self_check.measure(cases, DEVICE)
    assert verdict.fault is None
    assert max(each.error for each in verdict.measurements) < 0.008


@on(CARDS)
@pytest.mark.parametrize(("n", "k", "group"), [(24576, 1056, 16), (4096, 2080, 32)])
def test_fp4_linear(card, n, k, group):
    weight, dense = test_fp4.random_weight(n, k, group, factors=1e-3)
    assert_few_tokens(humming_layout.pack(weight, BF16), Shape(n, k, group, BF16), dense)


@on(["RTX 5090"])
@pytest.mark.parametrize(("group", "dtype"), [(16, BF16), (16, FP16), (32, BF16)], ids=str)
def test_hummings_layout_on_blackwell(card, group, dtype):
    from humming.config import LayerConfig

    weight, dense = test_fp4.random_weight(1024, 1056, group, factors=1e-3)
    usual = humming_layout.pack(weight, dtype)
    with mock.patch.object(LayerConfig, "use_native_dequant", True):
        packed = humming_layout.pack(weight, dtype)
        shape = humming_layout.packed_shape(1024, 1056, group, dtype, DEVICE)
    assert shape.native_order
    assert not packed.codes.equal(usual.codes)
    assert_few_tokens(packed, shape, dense)


@on(BLACKWELLS)
@pytest.mark.parametrize(("n", "k", "group"), [(20096, 1152, 16), (1152, 4224, 32)])
def test_the_layout_of_fp4_tensor_cores(card, n, k, group):
    from vllm.model_executor.layers.quantization.utils.nvfp4_utils import swizzle_blockscale

    weight, dense = test_fp4.random_weight(n, k, group, factors=1e-3)
    weight = humming_layout.with_plain_scales(weight, BF16)
    scales = swizzle_blockscale(weight.scales.view(torch.float8_e4m3fn))
    assert blackwell_layout.why_unreadable(weight, BF16) is None
    assert blackwell_layout.holds(weight.codes, scales, weight)
    assert not blackwell_layout.holds(weight.codes, weight.scales, weight)
    shape = Shape(n, k, group, BF16, row_major=True)
    assert_few_tokens((weight.codes, scales, weight.factors), shape, dense)


@on(["A100", "RTX 4090", "B200", "DGX Spark"])
def test_fp4_experts(card):
    """Each runs twice, since the blocks' tickets must be back at zero."""
    with mock.patch.object(experts, "variant", wraps=experts.variant) as variant:
        assert_passes(lambda: 2 * list(fp4_doctor._experts(32, DEVICE)))
    assert {call.args[2].capability for call in variant.call_args_list} == {card.capability}


@on(CARDS)
def test_svdquant(card):
    assert_passes(lambda: svdquant_doctor._svdquant(DEVICE))


@on(["A100", "RTX 4090", "B200", "DGX Spark"])
def test_routing_in_one_pass(card):
    assert_passes(lambda: routing.cases(2, 4, 4096, 20, BF16, DEVICE, in_one_pass=True))


@on(["A100", "RTX 4090", "B200", "DGX Spark"])
def test_deltanet_core(card):
    test_deltanet.test_plain_decode_with_padding(ranks=1, hidden=4096)
    test_deltanet.test_verification_after_rejected_drafts(tokens=4)
    test_deltanet.test_replayssm(count=33, window=16)
