"""Each prologue and epilogue on each weight decoder, against PyTorch."""

import pytest
import torch

from tests.kernels.w4 import test_fp4
from tests.support import DEVICE, nunchaku
from vllm_loop_plugin.kernels.dense import few_tokens as dense
from vllm_loop_plugin.kernels.fusion import Fusion
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens as fp4
from vllm_loop_plugin.kernels.w4.fp4 import humming_layout
from vllm_loop_plugin.kernels.w4.shape import Shape
from vllm_loop_plugin.kernels.w4.svdquant import few_tokens as svdquant
from vllm_loop_plugin.kernels.w4.svdquant import layout, reference
from vllm_loop_plugin.quantization.svdquant.format import Scheme

BF16 = torch.bfloat16
ALL = ("norm", "input_residual", "gated", "scale", "output_residual")


def draw(*shape):
    return torch.randn(shape, dtype=BF16, device=DEVICE)


def make_fusion(parts, tokens, n, k):
    given = {
        "norm": (1 + 0.3 * draw(k), 0.5),
        "input_residual": draw(tokens, k),
        "gated": True,
        "scale": 0.7,
        "output_residual": draw(tokens, n // (1 + ("gated" in parts))),
    }
    return Fusion(input_sum=draw(tokens, k), **{part: given[part] for part in parts})


def make_layer(decoder, n, k, **options):
    """The kernel, as a function of the inputs and a fusion, then the FP32 weight and the bias."""
    if decoder == "bf16":
        weight = draw(n, k) / k**0.5
        return lambda x, fusion: dense.linear(x, weight, fusion), weight.float(), 0
    if decoder in ("nvfp4", "mxfp4"):
        shape = Shape(n, k, 16 if decoder == "nvfp4" else 32, BF16)
        weight, values = test_fp4.random_weight(n, k, shape.group, factors=0.02 / k**0.5)
        packed, bias = humming_layout.pack(weight, BF16), draw(n)
        return (
            lambda x, fusion: fp4.multiply(x, packed, shape, bias, fusion, **options),
            values.float(),
            bias,
        )
    weight = nunchaku.random_weight(decoder, n, k, device=DEVICE)
    packed, spec = layout.pack(weight, BF16), layout.spec_of(weight, BF16, **options)

    def kernel(x, fusion):
        plan = svdquant.plan(spec, card_of(x.device), len(x) + -len(x) % 8, fusion.defines())
        return svdquant.multiply(x, packed, weight.bias, plan, fusion)

    return kernel, reference.dequantize(weight), weight.bias


def assert_matches(decoder, parts, n, k, token_counts, **options):
    kernel, weight, bias = make_layer(decoder, n, k, **options)
    for tokens in token_counts:
        x, fusion = 3 * draw(tokens, k), make_fusion(parts, tokens, n, k)
        y = kernel(x, fusion)
        if "input_residual" in parts:
            assert torch.equal(fusion.input_sum, x + fusion.input_residual)
        expected = fusion.reference(x, lambda normed: normed @ weight.T + bias)
        assert ((y - expected).norm(dim=1) < 0.008 * expected.norm(dim=1)).all(), tokens


DECODERS = pytest.mark.parametrize(
    "decoder", ["bf16", "nvfp4", "mxfp4", Scheme.AWQ, Scheme.INT4, Scheme.NVFP4], ids=str
)


@pytest.mark.gpu
@pytest.mark.smoke
@DECODERS
@pytest.mark.parametrize("parts", [ALL, ["norm"], ["gated"], ["output_residual"]], ids="+".join)
def test_each_fusion_on_each_decoder(decoder, parts):
    assert_matches(decoder, parts, 1152 if "gated" in parts else 1008, 2048, token_counts=(1, 3, 8))


@pytest.mark.gpu
@DECODERS
@pytest.mark.parametrize(("n", "k"), [(384, 1152), (6144, 1024), (24576, 640), (40064, 384)])
def test_each_schedule(decoder, n, k):
    assert_matches(decoder, ALL, n, k, token_counts=(5, 13, 32))


@pytest.mark.gpu
@pytest.mark.smoke
@pytest.mark.parametrize("decoder", ["nvfp4", "mxfp4", Scheme.AWQ, Scheme.INT4], ids=str)
@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_an_mlp_with_one_block_on_each_sm(decoder, ranks):
    """SenseNova-Loop's sizes. Up to 8 tokens, warps then push their sums to the other blocks."""
    counts, options = (*range(1, 10), 32), {"one_block_per_sm": True}
    assert_matches(decoder, ["gated"], 24576 // ranks, 4096, counts, **options)
    assert_matches(decoder, ["output_residual"], 4080, 12288 // ranks, counts, **options)


def test_the_reference_is_the_layers_of_pytorch():
    x, fusion = draw(3, 64), make_fusion(ALL, 3, 32, 64)
    with torch.device(DEVICE):
        norm, gate, up = torch.nn.RMSNorm(64, 0.5), *(torch.nn.Linear(64, 16) for _ in range(2))
    norm.weight.data = fusion.norm[0].float()
    normed = norm((x + fusion.input_residual).float())
    expected = 0.7 * torch.nn.SiLU()(gate(normed)) * up(normed) + fusion.output_residual
    got = fusion.reference(x, lambda z: torch.cat([gate(z), up(z)], 1))
    torch.testing.assert_close(got, expected)
    assert torch.equal(fusion.input_sum, x + fusion.input_residual)


def test_every_decoder_compiles_with_all_fusions_without_a_gpu():
    card, fusion = Card(90, 132), make_fusion(ALL, 1, 8, 8).defines()
    schedules = [dense.choose_schedule(64, k, 4, gated=True) for k in (1024, 3200)]
    spec = layout.LayerSpec(4096, 1024, 32, layout.Codes.SIGNED, True, BF16)
    programs = [
        *(
            dense.program(s, fusion, card, n=64, k=1024, x_stride=128, fp32_out=0)
            for s in schedules
        ),
        fp4.variant(Shape(4096, 1024, 16, BF16), 8, fusion, card, one_block_per_sm=False)[0],
        svdquant.plan(spec, card, 8, fusion).program,
    ]
    assert [program.compile()[:4] for program in programs] == [b"\x7fELF"] * 4


def test_what_cannot_be_fused_is_refused():
    with pytest.raises(ValueError, match="needs a norm"):
        Fusion(input_residual=draw(1, 8))
    x, fusion = draw(9, 64), make_fusion(["norm"], 9, 64, 64)
    spec = layout.LayerSpec(64, 64, 0, layout.Codes.SIGNED, True, BF16)
    with pytest.raises(ValueError, match="overflow in FP16"):
        svdquant.plan(spec._replace(dtype=torch.float16), Card(90, 132), 8, fusion.defines())
    for layer, size in ((spec, 8), (spec._replace(rounds=True), 16)):
        plan = svdquant.plan(layer, Card(90, 132), size, fusion.defines())
        with pytest.raises(ValueError, match=f"at most {size} tokens, and no norm"):
            svdquant.multiply(x, None, None, plan, fusion)
