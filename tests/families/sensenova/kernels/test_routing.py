"""The routing kernels. Without a GPU they run in Triton's interpreter, which has no BF16."""

from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file

from tests.support import DEVICE, HAS_GPU, goldens
from vllm_loop_plugin.families.sensenova.kernels.routing import fused, one_pass, reference
from vllm_loop_plugin.kernels.runtime.card import Card

gpu = pytest.mark.gpu
HALF = torch.bfloat16 if HAS_GPU else torch.float16
BOTH_VARIANTS = pytest.mark.parametrize("tiled", [False, True], ids=["few", "tiled"])

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


def error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def published(streams, device="cpu"):
    tensors = load_file(goldens.FOLDER / "router.safetensors", device=device)
    return {name[3:]: tensor for name, tensor in tensors.items() if name[1] == str(streams)}


def random_case(tokens, hidden, streams, dtype=HALF, identity=False, iterations=20, spread=6.0):
    """`route`'s arguments, with logits so far apart that Sinkhorn does not converge."""

    def draw(*shape):
        return torch.randn(shape, device=DEVICE)

    rows = 2 * streams + (0 if identity else streams**2)
    weight = draw(rows, streams * hidden) / (streams * hidden) ** 0.5
    state = draw(tokens, hidden).to(dtype), draw(tokens, streams, hidden).to(dtype)
    router = weight, draw(rows), (0.2 * draw(hidden)).to(dtype)
    return [*state, spread * draw(tokens, rows), *router, 1e-5, 0.7, iterations]


def assert_same_route(got, expected):
    # A gate that rounds the other way moves one token by an ulp. A dropped rounding moves all.
    limit = {torch.float32: 2e-6, torch.float16: 1e-4, torch.bfloat16: 6e-4}[got[0].dtype]
    for name, a, b in zip(("normed", "streams", "logits"), got, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert error(a, b) < limit, name


@pytest.mark.parametrize("streams", [2, 4])
def test_reference_gives_the_publishers_sublayer(streams):
    case = published(streams)
    logits = reference.router_logits(case["streams"], case["weight"], case["bias"])
    torch.testing.assert_close(reference.write_gates(logits, streams), case["write_gates"])
    torch.testing.assert_close(reference.mixing_matrix(logits, streams, 20), case["mix"])
    assert torch.equal(reference.read(case["streams"], logits, 1.0), case["read"])
    assert torch.equal(reference.merge(case["update"], case["streams"], logits, 20), case["merged"])


@BOTH_VARIANTS
@pytest.mark.parametrize("streams", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=gpu)], ids=str)
@pytest.mark.smoke
def test_kernel_gives_the_publishers_sublayer(dtype, streams, tiled):
    tokens = 20 if HAS_GPU else 3  # the interpreter is slow
    case = {name: tensor[:tokens] for name, tensor in published(streams, DEVICE).items()}
    case["weight"], case["bias"] = (published(streams, DEVICE)[key] for key in ("weight", "bias"))
    old, update = case["streams"].to(dtype), case["update"].to(dtype)

    def route(update, values, logits):
        norm = torch.zeros_like(update[0])
        router = (case["weight"], case["bias"], norm, 0.0, 1.0, 20)
        return fused.route(update, values, logits, *router, tiled)

    keep = torch.cat([torch.zeros(2 * streams), 200 * torch.eye(streams).flatten()])
    normed, kept, logits = route(torch.zeros_like(update), old, keep.repeat(tokens, 1).to(DEVICE))
    assert torch.equal(kept, old)
    limit = 6e-4 if dtype == torch.bfloat16 else 4e-3  # FP32 skips the publisher's roundings
    read = torch.nn.functional.rms_norm(case["read"].float(), [256], eps=0.0)
    assert error(normed, read.to(dtype)) < limit
    assert error(route(update, old, logits)[1], case["merged"]) < limit

    # Merging unit vectors in FP32 spells out the matrix and the gates.
    units = torch.eye(256, device=DEVICE).repeat(tokens, 1, 1)
    merged = route(units[:, streams], units[:, :streams], logits)[1]
    torch.testing.assert_close(merged[..., :streams], case["mix"], rtol=0, atol=5e-5)
    torch.testing.assert_close(merged[..., streams], case["write_gates"], rtol=0, atol=5e-5)


@BOTH_VARIANTS
@pytest.mark.parametrize(
    "case",
    [
        {"hidden": 200, "streams": 2},
        {"hidden": 320, "streams": 4},
        {"hidden": 64, "streams": 2, "identity": True},
        {"hidden": 64, "streams": 4, "identity": True, "dtype": torch.float32},
        {"hidden": 64, "streams": 2, "iterations": 1, "dtype": torch.float16},
        {"hidden": 64, "streams": 2, "iterations": 1000, "spread": 200.0},
        {"hidden": 64, "streams": 4, "iterations": 105, "spread": 200.0},
    ],
    ids=lambda case: "-".join(f"{key}={value}" for key, value in case.items()),
)
@pytest.mark.smoke
def test_kernel_matches_its_reference(case, tiled):
    update, streams, logits, *router = random_case(7 if HAS_GPU else 2, **case)
    for state in [(streams, logits), (streams[:, 0], None), (None, None)]:
        got = fused.route(update, *state, *router, tiled)
        assert_same_route(got, reference.route(update, *state, *router))
    merge = (update, streams, logits, router[-1])
    assert error(fused.collapse(*merge), reference.collapse(*merge)) < 6e-4


@gpu
@pytest.mark.parametrize("streams", [2, 4])
def test_every_token_count_at_full_width(streams):
    for tokens in (1, 2, 3, 16, 21, 22, 63, 64, 65, 127, 257, 1001, 4096, 8191, 8192):
        arguments = random_case(tokens, 4096, streams)
        got, expected = fused.route(*arguments), reference.route(*arguments)
        assert_same_route(got, expected)
        assert float((got[1] - expected[1]).abs().max()) < 0.13  # no single token is far off
        # TF32 would be 3e-4 from this, and BF16 weights 2e-3.
        weight, bias = arguments[3].double(), arguments[4].double()
        x = torch.nn.functional.rms_norm(got[1].flatten(1).double(), [streams * 4096], eps=1e-6)
        assert error(got[2], x @ weight.T + bias) < 2e-6


@gpu
@pytest.mark.parametrize(
    ("tokens", "case"),
    [
        (2049, {"hidden": 1280, "identity": True}),
        (2049, {"hidden": 256, "iterations": 1}),
        (9001, {"hidden": 256, "iterations": 1000, "spread": 200.0}),
    ],
)
@pytest.mark.smoke
def test_thousands_of_tokens_at_other_sizes(tokens, case):
    arguments = random_case(tokens, streams=2, **case)
    assert_same_route(fused.route(*arguments), reference.route(*arguments))


@pytest.mark.parametrize(("hidden", "rows"), [(4096, 8), (256, 4)])
def test_the_one_pass_kernel_compiles_without_a_gpu(hidden, rows):
    assert one_pass.program(hidden, rows, 20, Card(90)).compile()[:4] == b"\x7fELF"


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_first_call_compiles_the_kernels_for_other_token_counts_too(tokens, monkeypatch):
    kernels = MagicMock()
    monkeypatch.setattr(fused, "triton_kernels", kernels)
    monkeypatch.setattr(fused, "_compiled", set())

    def launched(*arguments):
        kernels.reset_mock()
        fused.route(*arguments)
        return {name.partition(".")[0] for name, *_ in kernels.mock_calls}

    few, tiled = {"route_few"}, {"merge_and_project", "read_and_norm"}
    update, streams, logits, *router = random_case(tokens, 64, 2)
    for state in [(streams, logits), (streams[:, 0], None), (None, None)]:
        assert launched(update, *state, *router) == few | tiled
        assert launched(update, *state, *router) == (few if tokens == 1 else tiled)


def test_batch_invariant_variant_ignores_the_other_tokens():
    arguments = random_case(70, 128, 2)
    alone = fused.route(*(tensor[-1:] for tensor in arguments[:3]), *arguments[3:], True)
    for one, among_others in zip(alone, fused.route(*arguments, True), strict=True):
        assert torch.equal(one, among_others[-1:])


@gpu
@pytest.mark.parametrize("tokens", [3, 300])
def test_compiled_and_in_a_cuda_graph(tokens):
    def two_sublayers(*arguments):
        normed, streams, logits = fused.route(*arguments)
        return fused.collapse(*fused.route(normed, streams, logits, *arguments[3:]), 20)

    arguments = random_case(tokens, 256, 2)
    compiled = torch.compile(two_sublayers, fullgraph=True, dynamic=True)
    compiled(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compiled(*arguments)
    arguments[0].normal_()
    graph.replay()
    assert torch.equal(output, two_sublayers(*arguments))


def test_ops_pass_pytorchs_own_checks():
    arguments = random_case(3, 64, 2)
    checks = ("test_schema", "test_faketensor")
    ops = torch.ops.vllm_loop_plugin
    for op, args in [(ops.route, arguments), (ops.collapse, [*arguments[:3], 20])]:
        assert set(torch.library.opcheck(op, tuple(args), test_utils=checks).values()) == {
            "SUCCESS"
        }
