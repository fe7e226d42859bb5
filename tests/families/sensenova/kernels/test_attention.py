"""The attention decode kernels against their reference, and the reference against transformers."""

import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.families.sensenova.kernels.test_deltanet import on_gpu
from tests.kernels.test_attention import random_cache
from vllm_loop_plugin.families.sensenova.kernels.attention import decode, reference
from vllm_loop_plugin.families.sensenova.kernels.attention.reference import (
    GatedAttention,
    Requests,
)
from vllm_loop_plugin.kernels.attention.reference import Batch
from vllm_loop_plugin.kernels.attention.splits import MOST_REQUESTS


def random_step(counts, lengths, heads=(16, 4), page_size=528, dtype=torch.bfloat16, rotated=64):
    """The last row is padding."""
    with torch.device("cuda"):
        cache, batch, slots = random_cache(counts, lengths, heads[1], 256, page_size, dtype)
        rows, turns = sum(counts) + 1, 7 * torch.rand(100, rotated // 2)
        layer = GatedAttention(
            *(torch.randn(2, 256) / 2).to(dtype),
            eps=0.1,
            angles=torch.cat([turns.cos(), turns.sin()], 1).to(dtype),
            sections=(rotated // 6 + 1, rotated // 6 - 2),
            cache=cache,
        )
        requests = Requests(batch, slots, torch.randint(100, (3, rows + 3))[:, :rows])
        return torch.randn(rows, 2 * sum(heads) * 256, dtype=dtype), layer, requests


def assert_same_step(counts, lengths, **options):
    qkv, layer, requests = random_step(counts, lengths, **options)
    twin = layer._replace(cache=layer.cache.clone())
    got = decode.decode(qkv, layer, requests, max(counts))[:-1].view(-1, 256).float()
    expected = reference.decode(qkv, twin, requests)[:-1].view(-1, 256).float()
    assert ((got - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()
    torch.testing.assert_close(layer.cache, twin.cache, rtol=0.01, atol=0.02, equal_nan=True)


@on_gpu
@pytest.mark.parametrize("tokens", range(1, 9))
def test_each_token_count_at_the_borders_of_tiles_and_pages(tokens):
    for length in (tokens, 32, 33, 530, 5001):
        assert_same_step([tokens], [length])
    assert_same_step([tokens, 1, max(tokens - 1, 1), 0, 0], [9000, 1, 66, 0, 0])


@on_gpu
@pytest.mark.parametrize("heads", [(16, 4), (8, 2), (4, 1), (2, 1)], ids=str)
def test_a_full_batch_at_each_tensor_parallel_size(heads):
    lengths = [20000, *torch.randint(1, 700, (MOST_REQUESTS - 1,)).tolist()]
    assert_same_step([1] * len(lengths), lengths, heads=heads, page_size=16)
    assert_same_step([1], [20000], heads=heads)


@on_gpu
def test_other_sizes():
    assert_same_step([8, 5], [300, 40], heads=(8, 1), dtype=torch.float16, rotated=256)
    assert_same_step([3], [100], heads=(6, 2), rotated=16)


@torch.no_grad()
def test_the_reference_matches_transformers():
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256}
    config = Qwen3_5TextConfig(**sizes, rope_parameters=rope | {"mrope_section": [13, 11, 8]})
    config._attn_implementation = "sdpa"
    module = modeling_qwen3_5.Qwen3_5Attention(config, layer_idx=0)
    rotary = modeling_qwen3_5.Qwen3_5TextRotaryEmbedding(config)
    x, positions = torch.randn(7, 64), torch.randint(50, (3, 7))
    turns = torch.arange(50)[:, None] * rotary.inv_freq
    layer = GatedAttention(
        *(module.q_norm.weight.normal_(0, 0.3), module.k_norm.weight.normal_(0, 0.3), 1e-6),
        *(torch.cat([turns.cos(), turns.sin()], 1), (11, 8), torch.zeros(3, 2, 4, 512)),
    )
    qkv = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], dim=1)
    slots, outputs = torch.tensor([8, 9, 10, 11, 0, 1, 2]), []
    for first, end in ((0, 3), (3, 4), (4, 7)):
        batch = map(torch.tensor, ([0, end - first], [end], [[2, 0]]))
        requests = Requests(Batch(*batch), slots[first:end], positions[:, first:end])
        outputs.append(module.o_proj(reference.decode(qkv[first:end], layer, requests)))
    expected = module(x[None], rotary(x, positions[:, None]), attention_mask=None)[0][0]
    torch.testing.assert_close(torch.cat(outputs), expected, rtol=1e-4, atol=1e-5)
