"""Each portable kernel compiles for each GPU, and fits it. None of this needs a GPU."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.other_cards import CARDS, resources
from tests.support.triton_targets import resources_of_launches
from vllm_loop_plugin.families.sensenova.kernels.deltanet import decode as deltanet
from vllm_loop_plugin.families.sensenova.kernels.routing import fused, one_pass
from vllm_loop_plugin.kernels.fusion import GATED, NO_FUSION
from vllm_loop_plugin.kernels.runtime import ops
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.w4.experts import few_tokens as experts
from vllm_loop_plugin.kernels.w4.experts import fp8 as fp8_experts
from vllm_loop_plugin.kernels.w4.experts.reference import Experts
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens, linear
from vllm_loop_plugin.kernels.w4.shape import Shape
from vllm_loop_plugin.kernels.w4.svdquant import few_tokens as svdquant_few_tokens
from vllm_loop_plugin.kernels.w4.svdquant import linear as svdquant
from vllm_loop_plugin.kernels.w4.svdquant.layout import Codes, LayerSpec

BF16, FP16 = torch.bfloat16, torch.float16
ALL_CARDS = CARDS | {"H100": Card(90, 132)}
TARGETS = {card.capability: card for card in ALL_CARDS.values()}


def fp4_linear(card):
    own_tokens = linear.ALL_TOKENS if card.is_tuned else 32
    options = {"fp8": card.has("fp8"), "one_block_per_sm": True}
    gate_up, down = Shape(24576, 4096, 16, BF16), Shape(4096, 12288, 32, BF16)
    yield from linear.programs_for(gate_up, card, own_tokens, gated=True, **options)
    yield from linear.programs_for(down, card, own_tokens, **options)
    others = [Shape(12288, 4096, 16, FP16, native_order=card.has("fp4"))]
    others += [gate_up._replace(row_major=True), down._replace(row_major=True)] * card.has("fp4")
    for shape in others:
        yield from few_tokens.programs(shape, NO_FUSION.defines(), card, one_block_per_sm=True)


def fp4_experts(card):
    for shape, is_down in (
        (Shape(1536, 2048, 32, BF16), False),
        (Shape(2048, 768, 16, BF16), True),
    ):
        yield experts.variant(shape, 8, card, is_down=is_down)[0]
    if card.has("wgmma"):
        yield from fp8_experts.programs_for(Experts(None, None, None, 2048, 768, 32), BF16, card)


def awq(card):
    layer = LayerSpec(24576, 4096, 0, Codes.WITH_OFFSETS, False, BF16)
    yield from svdquant.programs_for(layer._replace(n=4096), card)
    for size in (8, 16, 32):
        yield svdquant_few_tokens.plan(layer, card, size, GATED.defines()).program


def routers(card):
    for hidden, rows in ((4096, 8), (4096, 4)):
        if one_pass.fits_card(hidden, rows, card):
            yield one_pass.program(hidden, rows, 20, card)


def deltanet_core(card):
    for tokens, ring in ((1, ()), (4, ()), (8, ()), (1, (16, 16)), (4, (20, 16))):
        sizes = deltanet.Sizes(16, 32, 4096, tokens, *ring)
        for grid in deltanet.possible_grids(sizes, card):
            yield deltanet.program(sizes, grid, BF16, card)


@pytest.mark.parametrize("capability", sorted(TARGETS))
@pytest.mark.parametrize("kernels", [fp4_linear, fp4_experts, awq, routers, deltanet_core])
def test_shared_memory_and_registers_fit_with_no_spills(kernels, capability):
    card = TARGETS[capability]
    needs = {kernel: resources(kernel) for kernel in set(kernels(card))}
    misfits = {
        " ".join(kernel.defines): need
        for kernel, need in needs.items()
        if need.shared_bytes > card.shared_bytes
        or need.registers * kernel.threads > 65536
        or need.local_bytes
        or need.is_serialized
    }
    assert needs
    assert misfits == {}


def launch_the_routers_in_triton(capability):
    update, streams = torch.zeros(16, 4096, dtype=BF16), torch.zeros(16, 2, 4096, dtype=BF16)
    logits, router = torch.zeros(16, 8), (torch.zeros(8, 8192), torch.zeros(8), update[0])
    inputs = (update, streams, logits)
    with mock.patch.object(ops, "card_of", return_value=TARGETS[capability]):
        for launch in (fused._route_few, fused._route_tiled):
            launch((*inputs, *router), inputs, (1e-6, 1.0, 20))
        fused.collapse(*inputs, 20)


@pytest.mark.parametrize("capability", sorted(TARGETS))
def test_the_routers_in_triton_fit_with_no_spills(capability):
    needs = resources_of_launches(launch_the_routers_in_triton, capability)
    assert [need.local_bytes for need in needs] == [0] * 4
    assert max(need.shared_bytes for need in needs) <= TARGETS[capability].shared_bytes


@given(
    card=st.sampled_from(sorted(ALL_CARDS.values())),
    n=st.integers(1, 2000),
    k=st.integers(1, 200),
    group=st.sampled_from([16, 32]),
    gated=st.booleans(),
    row_major=st.booleans(),
)
def test_any_fp4_layer_fits_the_shared_memory(card, n, k, group, gated, row_major):
    shape = Shape(128 * n, 128 * k, group, BF16, row_major=row_major and card.has("fp4"))
    own_tokens = linear.ALL_TOKENS if card.is_tuned else 32
    options = {"fp8": card.has("fp8"), "gated": gated, "one_block_per_sm": True}
    kernels = linear.programs_for(shape, card, own_tokens, **options)
    assert max(kernel.shared_bytes for kernel in kernels) <= card.shared_bytes - 1024
