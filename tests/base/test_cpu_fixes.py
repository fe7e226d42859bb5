"""Requests that vLLM's own CPU engine answers wrongly, or dies of."""

from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
from vllm import SamplingParams, _custom_ops

from tests.support import damage, families, goldens, oracle
from tests.support.configs import load_model
from tests.support.engine import CHUNKS_OF_64, run_engine
from tests.support.requests import BF16_LIMIT, assert_match, distances, unequal_prompts

pytestmark = pytest.mark.cpu


def seeded_tokens(llm):
    params = SamplingParams(seed=5, max_tokens=12, ignore_eos=True, detokenize=False)
    prompts = [{"prompt_token_ids": list(range(length))} for length in (20, 200)]
    return [out.outputs[0].token_ids for out in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.engine
def test_a_seed_gives_the_same_tokens_however_the_prompt_is_chunked(tmp_path):
    damage.write("looped", tmp_path)
    args = damage.FLAGS["looped"] | {"probe": seeded_tokens, "dtype": "float32"}
    whole, chunked = (
        run_engine(tmp_path, [], max_num_batched_tokens=budget, **args).probed
        for budget in (1024, 32)
    )
    assert whole == chunked
    assert len(set(whole[1])) > 6


def test_the_convolution_gets_a_single_token_with_the_strides_that_it_checks(tmp_path, monkeypatch):
    """Its kernel exists only on a CPU with AVX-512 BF16."""
    damage.write("looped", tmp_path)
    load_model(tmp_path, **damage.FLAGS["looped"])
    monkeypatch.setattr(torch.ops._C, "causal_conv1d_fwd_cpu", lambda x, *_: x, raising=False)
    row = torch.randn(1, 12)[:, :8].contiguous()  # as vLLM cuts q, k and v from beside z
    assert row.T.stride() == (1, 12)
    others = ("weight", "bias", "conv_states", "query_start_loc", "cache_indices")
    others += ("has_initial_state", "silu_activation", "is_weight_packed")
    given = _custom_ops.causal_conv1d_fwd_cpu(x=row.T, **dict.fromkeys(others))
    assert given.stride() == (1, 8)
    assert given.equal(row.T)


def test_each_draft_is_verified_with_its_own_requests_settings(tmp_path):
    from vllm.v1.sample import rejection_sampler

    damage.write("looped", tmp_path)
    load_model(tmp_path, **damage.FLAGS["looped"])
    expand, ends = rejection_sampler.expand_batch_to_tokens, torch.tensor([2, 2, 3, 5]).int()
    temperatures = expand(torch.tensor([0.5, 2, 0, 0.25]), ends, 5, replace_from=0, replace_to=1)
    assert temperatures.tolist() == [0.5, 0.5, 1, 0.25, 0.25]
    assert expand(torch.tensor([7, 8, 9, 320]).int(), ends, 5).tolist() == [7, 7, 9, 320, 320]

    top_k = SimpleNamespace(all_greedy=False, temperature=torch.ones(1), top_k=ends[:1], top_p=None)
    no_drafts = rejection_sampler.apply_sampling_constraints(torch.empty(0, 9), ends[:1] * 0, top_k)
    assert no_drafts.shape == (0, 9)


@pytest.mark.engine
def test_an_adapter_of_the_tables_stays_in_its_request(tmp_path):
    """In prompts' log-probabilities, which are scored in chunks, and in the prefix cache too."""
    model = families.write_model("llama", tmp_path, num_hidden_layers=2)
    plain = unequal_prompts(150, 40)
    without = oracle.answer(oracle.copy_out(model, damage.PLAN), plain)
    targets = ["embed_tokens", "v_proj", "lm_head"]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(parameter, std=0.15)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged = oracle.answer(oracle.copy_out(adapted.merge_and_unload(), damage.PLAN), plain)

    requests = [replace(plain[1], adapter=str(tmp_path / "adapter")), *plain]
    args = damage.FLAGS["looped"] | {"enable_lora": True, "long_prefill_token_threshold": 32}
    again = replace(plain[0], decode_only=True)
    run = run_engine(tmp_path, [*requests, again], earlier=requests, **args)
    assert run.cached_tokens[-1] > 0
    assert_match(run.answers, [merged[1], *without, without[0]._replace(prefill=None)])
    assert min(distances(without, merged).values()) > 3 * BF16_LIMIT


@pytest.mark.engine
def test_a_last_chunk_of_one_token_with_drafts(tmp_path):
    twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    requests, draft = unequal_prompts(65, steps=3), {"method": "mtp", "num_speculative_tokens": 2}
    alone = unequal_prompts(1, decode_only=True)
    run = run_engine(tmp_path, requests, earlier=alone, speculative_config=draft, **CHUNKS_OF_64)
    assert_match(run.answers, oracle.answer(twin, requests, tokens=run.tokens))
    assert "Tuned path off: prefix caching" in run.log
