"""The DeltaNet decode kernel against its reference, and the reference against transformers."""

import pytest
import torch
from torch.utils._pytree import tree_map_only
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from vllm_loop_plugin.families.sensenova.kernels.deltanet import decode, reference
from vllm_loop_plugin.families.sensenova.kernels.deltanet.reference import DeltaNet, Requests, Ring


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.smoke(test))


def random_layer(heads, hidden, slots, tokens, dtype=torch.bfloat16, channels_first=False):
    """As in vLLM's pages, there are gaps between the slots."""
    channels = (2 * heads[0] + heads[1]) * 128
    with torch.device("cuda"):
        shape = (channels, 2 + tokens) if channels_first else (2 + tokens, channels)
        past = torch.randn(slots, 2, *shape, dtype=dtype)[:, 0]
        return DeltaNet(
            ba=(torch.randn(2 * heads[1], hidden) / hidden**0.5).to(dtype) if hidden else None,
            conv=(torch.randn(channels, 4) / 2).to(dtype),
            a_log=torch.randn(heads[1]) - 3,
            dt_bias=torch.randn(heads[1]),
            norm=(1 + torch.randn(128) / 4).to(dtype),
            eps=1e-6,
            conv_states=past.transpose(1, 2) if channels_first else past,
            states=torch.randn(slots, heads[1] + 1, 128, 128)[:, 1:],
        )


def random_inputs(layer, rows):
    width = 2 * layer.heads[1] if layer.ba is None else layer.ba.shape[1]
    widths = (width, len(layer.conv) + 128 * layer.heads[1])
    return [torch.randn(rows, n, device="cuda", dtype=layer.conv.dtype) for n in widths]


def with_own_caches(layer):
    return layer._replace(conv_states=layer.conv_states.clone(), states=layer.states.clone())


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def assert_same_step(layer, twin, requests, rows, real_rows, **options):
    inputs = random_inputs(layer, rows)
    twin_ring = tree_map_only(torch.Tensor, torch.clone, requests.ring)
    got = decode.decode(*inputs, layer, requests, **options)
    expected = reference.decode(*inputs, twin, requests._replace(ring=twin_ring))
    torch.testing.assert_close(got[real_rows], expected[real_rows], rtol=0.01, atol=1e-3)
    assert torch.equal(layer.conv_states, twin.conv_states)
    torch.testing.assert_close(layer.states, twin.states, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(requests.ring, twin_ring, rtol=1e-4, atol=1e-4)


def random_ring(layer, window, length, positions, flushes=None):
    (key_heads, value_heads), slots = layer.heads, len(layer.states)
    with torch.device(layer.states.device):
        gates = -torch.rand(slots, value_heads, length) / 4
        return Ring(
            torch.randn(slots, 2, value_heads, length, 128)[:, 0],
            torch.randn(slots, key_heads, length, 128) / 128**0.5,
            gates.cumsum(-1) if flushes is None else gates,
            *(positions, flushes, window),
        )


@on_gpu
@pytest.mark.parametrize("hidden", [4096, 0], ids=["projects", "given-ba"])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_plain_decode_with_padding(ranks, hidden):
    layer = random_layer((16 // ranks, 32 // ranks), hidden, slots=6, tokens=1)
    requests = Requests(ints([3, 1, 5, 0, 0])[:, None])
    weights = torch.zeros(100_003, device="cuda")
    assert_same_step(layer, with_own_caches(layer), requests, 5, slice(3), next_weights=weights)


@on_gpu
@pytest.mark.parametrize("tokens", range(1, reference.MOST_TOKENS + 1))
def test_verification_after_rejected_drafts(tokens):
    """Request n has n tokens, and a last one is padding."""
    layer = random_layer((16, 32), 4096, slots=1 + tokens**2, tokens=tokens)
    twin, counts = with_own_caches(layer), torch.arange(1, tokens + 1)
    slots = torch.cat([1 + torch.randperm(tokens**2).view(tokens, -1), torch.zeros(1, tokens)])
    rows = int(counts.sum())
    for accepted in (counts.flip(0), counts):
        requests = Requests(ints(slots), ints([0, *counts.cumsum(0), rows]), ints([*accepted, 1]))
        assert_same_step(layer, twin, requests, rows + 2, slice(rows))


@on_gpu
@pytest.mark.parametrize("tokens", range(1, reference.MOST_TOKENS + 1))
def test_one_request_whose_heads_are_shared_between_blocks(tokens):
    layer = random_layer((16, 32), 4096, slots=1 + tokens, tokens=tokens)
    twin, slots, accepted = with_own_caches(layer), ints(1 + torch.randperm(tokens))[None], 1
    for count in (tokens, *range(tokens, 0, -1)):
        requests = Requests(slots, ints([0, count]), ints([accepted]))
        assert_same_step(layer, twin, requests, tokens, slice(count), x_is_ready=count % 2)
        accepted = 1 + int(torch.randint(count, ()))


@on_gpu
@pytest.mark.parametrize(
    ("heads", "hidden", "options"),
    [
        ((2, 2), 256, {}),
        ((2, 6), 5120, {}),
        ((1, 4), 1000, {"dtype": torch.float16}),
        ((2, 4), 0, {"channels_first": True}),
    ],
)
def test_other_sizes_and_layouts(heads, hidden, options):
    layer = random_layer(heads, hidden, slots=4, tokens=3, **options)
    requests = Requests(ints([[2, 3, 1]]), ints([0, 3]), ints([2]))
    assert_same_step(layer, with_own_caches(layer), requests, rows=3, real_rows=slice(3))


@on_gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_more_blocks_than_run_at_once(tokens):
    """It is run twice, since the blocks' tickets must be back at zero."""
    layer = random_layer((16, 32), 4096, slots=1 + 40 * tokens, tokens=tokens)
    slots = ints(1 + torch.randperm(40 * tokens)).view(40, -1)
    drafts = (ints(range(0, 41 * tokens, tokens)), ints(1 + torch.randint(tokens, (40,))))
    requests, twin = Requests(slots, *drafts[: 2 * (tokens > 1)]), with_own_caches(layer)
    for _ in range(2):
        assert_same_step(layer, twin, requests, 40 * tokens, slice(None))


@on_gpu
@pytest.mark.parametrize(("count", "window"), [(1, 16), (2, 32), (5, 3), (33, 16)])
def test_replayssm(count, window):
    layer = random_layer((16, 32), 4096, slots=1 + count, tokens=1)
    slots, twin = ints(1 + torch.randperm(count))[:, None], with_own_caches(layer)
    for first in (0, 1, window - 1):
        positions = ints((first + torch.arange(count)) % window)
        flushes = (positions == window - 1) | (slots[:, 0] % 4 == 0)  # also at a block's end
        ring = random_ring(layer, window, window, positions, flushes.to(torch.int8))
        assert_same_step(layer, twin, Requests(slots, ring=ring), count, slice(None))


@on_gpu
@pytest.mark.parametrize(("count", "tokens"), [(1, 4), (2, 8), (5, 2), (33, 4)])
def test_replayssm_with_drafts(count, tokens):
    layer = random_layer((16, 32), 4096, slots=1 + count, tokens=tokens)
    slots, twin = ints(1 + torch.randperm(count))[:, None], with_own_caches(layer)
    for first in (0, 5, 16):
        lengths = 1 + (first + torch.arange(count)) % tokens
        held = (first + torch.arange(-1, count)) % 17
        trackers = ints(torch.stack([torch.randint(16 + tokens, held.shape), held], dim=1))
        ring = random_ring(layer, 16, 16 + tokens, trackers)
        drafts = ints([0, *lengths.cumsum(0)]), ints(1 + torch.randint(tokens, (count,)))
        requests = Requests(slots.expand(-1, tokens), *drafts, ring)
        assert_same_step(layer, twin, requests, int(lengths.sum()), slice(None))


@on_gpu
def test_states_after_2000_steps():
    layer = random_layer((2, 4), 256, slots=2, tokens=1)
    twin, requests = with_own_caches(layer), Requests(ints([[1]]))
    for x, qkvz in zip(*(rows.split(1) for rows in random_inputs(layer, 2000)), strict=True):
        decode.decode(x, qkvz, layer, requests)
        reference.decode(x, qkvz, twin, requests)
    assert_same_step(layer, twin, requests, rows=1, real_rows=slice(1))


def transformers_layer():
    """One of transformers, and the same with empty caches for the reference."""
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "hidden_size": 64}
    module = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(**sizes), layer_idx=0)
    module.A_log.copy_(torch.randn(4) - 2)
    module.norm.weight.normal_(1, 0.3)
    layer = DeltaNet(
        torch.cat([module.in_proj_b.weight, module.in_proj_a.weight]),
        *(module.conv1d.weight[:, 0], module.A_log, module.dt_bias, module.norm.weight, 1e-6),
        *(torch.zeros(4, 5, 1024), torch.zeros(4, 4, 128, 128)),
    )
    return module, layer


def reference_step(module, layer, x, requests):
    qkvz = torch.cat([module.in_proj_qkv(x), module.in_proj_z(x)], dim=-1)
    return module.out_proj(reference.decode(x, qkvz, layer, requests))


@torch.no_grad()
def test_the_reference_with_a_ring_matches_transformers():
    (module, layer), x, outputs = transformers_layer(), torch.randn(11, 64), []
    ring = random_ring(layer, 4, 4, torch.zeros(1, dtype=torch.int32), torch.zeros(1))
    for step, token in enumerate(x.split(1)):
        ring.positions[0], ring.flushes[0] = step % 4, step % 4 == 3
        outputs.append(
            reference_step(module, layer, token, Requests(torch.tensor([[2]]), ring=ring))
        )
    torch.testing.assert_close(torch.cat(outputs), module(x[None])[0], rtol=1e-4, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("has_ring", [False, True])
def test_the_reference_with_rejected_drafts_matches_transformers(has_ring):
    module, layer = transformers_layer()
    kept_inputs, kept_outputs, accepted = [], [], 1
    trackers = torch.zeros(4, 2, dtype=torch.int32)
    ring = random_ring(layer, 5, 8, trackers) if has_ring else None
    for keeps in (2, 1, 3, 3, 1, 2):
        x = torch.randn(3, 64)
        requests = Requests(*map(torch.tensor, ([[3, 1, 2]], [0, 3], [accepted])), ring)
        kept_outputs.append(reference_step(module, layer, x, requests)[:keeps])
        start, held = trackers[3].tolist()
        flushed = held * (held + 3 > 5)
        trackers[3] = torch.tensor([(start + flushed) % 8, held - flushed + keeps])
        kept_inputs.append(x[:keeps])
        accepted = keeps
    expected = module(torch.cat(kept_inputs)[None])[0]
    torch.testing.assert_close(torch.cat(kept_outputs), expected, rtol=1e-4, atol=1e-5)
