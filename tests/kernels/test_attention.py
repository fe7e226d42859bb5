"""RoPE and decode attention against their reference, and the reference against transformers."""

import pytest
import torch
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as turn_pairs
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as turn_halves

from vllm_loop_plugin.kernels.attention import reference
from vllm_loop_plugin.kernels.attention.reference import Batch, Rotary
from vllm_loop_plugin.kernels.attention.splits import MOST_REQUESTS

gpu, smoke = pytest.mark.gpu, pytest.mark.smoke
# Heads, KV heads and their size: Ouro, Nanbeige, Huginn, one of its five ranks, and TinyLlama.
PUBLISHED = [(16, 16, 128), (48, 8, 128), (55, 55, 96), (11, 11, 96), (32, 4, 64)]


def random_cache(counts, lengths, kv_heads, size, page_size, dtype):
    """The last slot is padding's. What no request has cached is NaN, as a reused page may be."""
    pages = torch.randperm(len(counts) * -(-max(lengths) // page_size)).view(len(counts), -1)
    cache = torch.full((pages.numel(), page_size, kv_heads, 2 * size), torch.nan, dtype=dtype)
    slots = []
    for own, count, length in zip(pages, counts, lengths, strict=True):
        places = (own[:, None] * page_size + torch.arange(page_size)).flatten()[:length]
        old, new = places.split([length - count, count])
        cache.flatten(0, 1)[old] = torch.randn(len(old), kv_heads, 2 * size, dtype=dtype)
        slots.append(new)
    batch = (torch.tensor([0, *counts]).cumsum(0), torch.tensor(lengths), pages)
    all_slots = torch.cat([*slots, torch.tensor([-1])])
    return cache.transpose(1, 2), Batch(*(each.int() for each in batch)), all_slots


def random_inputs(tokens, heads, kv_heads, size, dtype):
    """Huginn's shapes get its bias, and its kind of RoPE."""
    turns, is_huginn = 7 * torch.rand(100, size // 2), size == 96
    bias = torch.randn(2, heads * size, dtype=dtype) if is_huginn else None
    turn = Rotary(torch.cat([turns.cos(), turns.sin()], 1).to(dtype), is_huginn, bias)
    widths = [count * size for count in (heads, kv_heads, kv_heads)]
    qkv = torch.randn(tokens, sum(widths), dtype=dtype).split(widths, dim=1)
    return qkv, torch.randint(100, (tokens,)), turn


def assert_same_step(counts, lengths, sizes, page_size=16, dtype=torch.bfloat16):
    from vllm_loop_plugin.kernels.attention import decode, rotary

    with torch.device("cuda"):
        cache, batch, slots = random_cache(counts, lengths, *sizes[1:], page_size, dtype)
        (q, k, v), positions, turn = random_inputs(len(slots), *sizes, dtype)
    twin = cache.clone()
    queries = rotary.rotate_and_store((q, k, v), positions, turn, cache, slots)
    got = decode.attend(queries, cache, batch, max(counts))[:-1].view(-1, sizes[2]).float()
    q, k = reference.rotate(q, k, positions, turn)
    reference.store(k, v, twin, slots)
    expected = reference.attend(q, twin, batch)[:-1].view(-1, sizes[2])
    assert ((got - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()
    torch.testing.assert_close(cache, twin, rtol=0.01, atol=0.02, equal_nan=True)


@gpu
@smoke
@pytest.mark.parametrize("sizes", PUBLISHED, ids=str)
def test_decode_at_the_borders_of_tiles_and_pages(sizes):
    for tokens in (1, 3, 8):
        for length in (tokens, 32, 33, 530, 5001):
            assert_same_step([tokens], [length], sizes)
        assert_same_step([tokens, 1, max(tokens - 1, 1), 0, 0], [3000, 1, 66, 0, 0], sizes)
    lengths = [1000, *range(1, 20 * (MOST_REQUESTS - 1), 20)]
    assert_same_step([1] * MOST_REQUESTS, lengths, sizes, page_size=64, dtype=torch.float16)


@gpu
@smoke
def test_a_request_sees_the_key_that_another_writes_in_the_same_step():
    """vLLM's prefix cache gives out a page in the step that fills it.

    In a graph, attention starts while the slow projection still runs.
    """
    from vllm_loop_plugin.kernels.attention import decode, rotary
    from vllm_loop_plugin.kernels.dense import streaming

    with torch.device("cuda"):
        cache, batch, slots = random_cache([1, 1], [16, 17], 2, 128, 16, torch.bfloat16)
        _, positions, turn = random_inputs(3, 2, 2, 128, torch.bfloat16)
        x, weight = torch.randn(3, 1 << 16).bfloat16(), torch.randn(768, 1 << 16).bfloat16() / 256
    batch.pages[1, 0] = batch.pages[0, 0]

    def step(cache):
        qkv = streaming.linear(x, weight).chunk(3, dim=1)
        queries = rotary.rotate_and_store(qkv, positions, turn, cache, slots)
        return queries, decode.attend(queries, cache, batch, 1)

    step(cache.clone())  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        queries, got = step(cache)
    graph.replay()
    expected = reference.attend(queries, cache, batch)
    torch.testing.assert_close(got[:2].float(), expected[:2], rtol=0, atol=0.02)


@gpu
@smoke
@pytest.mark.parametrize("sizes", PUBLISHED, ids=str)
def test_rope_for_many_tokens(sizes):
    from vllm_loop_plugin.kernels.attention import rotary

    with torch.device("cuda"):
        (q, k, _), positions, turn = random_inputs(300, *sizes, torch.bfloat16)
    got, expected = (each.rotate(q, k, positions, turn) for each in (rotary, reference))
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0.001)


@pytest.mark.parametrize("size", [64, 96])
def test_the_reference_matches_transformers(size):
    (q, k, v), positions, turn = random_inputs(7, 4, 4 if size == 96 else 2, size, torch.float32)
    cache, batch, slots = random_cache([7], [7], k.shape[1] // size, size, 4, torch.float32)
    ours = reference.rotate(q, k, positions, turn)
    reference.store(ours[1], v, cache, slots[:-1])

    cos, sin = turn.angles[None, positions].chunk(2, -1)
    if turn.is_interleaved:
        biased = torch.stack([q, k]) + turn.bias[:, None]
        q, k = (turn_pairs(x.view(1, 7, -1, size), sin, cos) for x in biased)
    else:
        heads = (x.view(1, 7, -1, size) for x in (q, k))
        q, k = turn_halves(*heads, cos.tile(2), sin.tile(2), unsqueeze_dim=2)
    heads = (x.reshape(1, 7, -1, size).transpose(1, 2) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(*heads, is_causal=True, enable_gqa=True)[0].transpose(0, 1).flatten(1)
    torch.testing.assert_close(reference.attend(ours[0], cache, batch), expected)
