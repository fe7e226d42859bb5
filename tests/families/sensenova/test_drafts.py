"""Drafts in a real engine: the target's results must not change, and the drafts must be right."""

import functools

import pytest
import torch
from safetensors.torch import load

from tests.support import HAS_GPU, families, goldens, hub, oracle, probes, published
from tests.support.engine import run_engine
from tests.support.requests import (
    BF16_LIMIT,
    MISLEADS_NGRAMS,
    Request,
    assert_match,
    assert_within,
    distance,
    unequal_prompts,
)

pytestmark = pytest.mark.engine
gpu, full = pytest.mark.gpu, pytest.mark.full

# As published: before the loop, the end of each pass, after the loop, and the final norm.
FEATURES = [1, 5, 9, 10, "final_postnorm"]
REQUESTS = [*unequal_prompts(3, 131, steps=24), Request(goldens.IMAGE_PROMPT, steps=24)]


def speculation(method, tokens, **more):
    """A random draft is never right, so vLLM is told to accept some tokens anyway, on a GPU."""
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.0}
    return (
        {"method": method, "num_speculative_tokens": tokens} | (synthetic if HAS_GPU else {}) | more
    )


# On a GPU the default head is a 4-bit copy, whose logits are too far from the oracle's.
EXACT_HEAD = {"draft_lm_head_quantization": None} if HAS_GPU else {}
MTP = {
    "speculative_config": speculation("mtp", 2, **EXACT_HEAD),
    "probe": probes.mtp_logits,
}


def assert_head(logits, twin, tensors):
    expected = oracle.mtp_logits(twin, tensors, [*probes.PROMPT, probes.NEXT_TOKEN])
    assert_within({"head": distance(logits, expected)}, BF16_LIMIT)


def assert_the_target_is_unchanged(run, twin, folder):
    assert_match(run.answers, oracle.answer(twin, REQUESTS, folder, run.tokens))
    if not HAS_GPU:  # no synthetic acceptance, and no forced token where a draft is rejected
        return
    for request, tokens in zip(REQUESTS, run.tokens, strict=True):
        drafted = sum(token != request.forced_token for token in tokens)
        assert 2 <= drafted < request.steps - 2


def assert_features(got, twin):
    expected = oracle.features(twin, probes.PROMPT, FEATURES[:-1])
    pairs = zip(FEATURES, got.chunk(5, 1), expected.chunk(5, 1), strict=True)
    assert_within({feature: distance(*pair) for feature, *pair in pairs}, BF16_LIMIT)


@pytest.mark.parametrize(
    "layout",
    [pytest.param("awq", marks=gpu), "nvfp4_preview", pytest.param("nvfp4_w4a16", marks=full)],
)
def test_mtp(layout, tmp_path):
    tensors = published.WRITERS[layout](tmp_path)
    twin, run = oracle.sensenova(tmp_path, tensors), run_engine(tmp_path, REQUESTS, **MTP)
    assert_the_target_is_unchanged(run, twin, tmp_path)
    assert_head(run.probed, twin, tensors)


def head_errors(llm):
    """How far the draft's head is from the target's, at sizes of the plugin's kernel and beyond."""
    target, draft = llm.apply_model(lambda model: model)[0], probes.draft(llm)
    x = torch.randn(40, llm.model_config.get_hidden_size(), device="cuda", dtype=torch.bfloat16)
    both = ([model.compute_logits(x[:n]).float() for model in (draft, target)] for n in (1, 9, 40))
    return [distance(*pair) for pair in both]


def head_errors_before_and_after_a_reload(llm):
    before = head_errors(llm)
    llm.apply_model(lambda model: model.language_model.lm_head.weight.data.zero_())
    for tensor in probes.draft(llm).lm_head.parameters():
        tensor.data.zero_()
    llm.collective_rpc("reload_weights")
    return before + head_errors(llm)


@gpu
def test_the_default_4_bit_draft_head(tmp_path):
    twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    draft, probe = speculation("mtp", 3), head_errors_before_and_after_a_reload
    run = run_engine(tmp_path, REQUESTS, speculative_config=draft, probe=probe)
    assert_the_target_is_unchanged(run, twin, tmp_path)
    assert all(0.05 < error < 0.13 for error in run.probed), run.probed  # NVFP4 rounds by 0.095


@full
@pytest.mark.parametrize("place", ["mtp.safetensors", "mtp/"])
def test_mtp_by_a_hub_name_and_then_offline(place, tmp_path):
    folder = goldens.write_case("release", tmp_path / "model")
    twin, head = oracle.sensenova(folder), load((folder / "mtp.safetensors").read_bytes())
    if place == "mtp/":
        (folder / "mtp.safetensors").unlink()
        published.write_shards(folder / "mtp", head, 2)
    with hub.mock_hub(folder, tmp_path / "cache") as online:
        first = run_engine(hub.NAME, REQUESTS[:1], environment=online, **MTP)
    second = run_engine(hub.NAME, REQUESTS[:1], environment=online | {"HF_HUB_OFFLINE": "1"}, **MTP)
    for run in (first, second):
        assert_head(run.probed, twin, head)


def features_kernels_and_head_errors(llm):
    with probes.recording_kernels() as kernels:
        x = torch.randn(6, llm.model_config.get_hidden_size(), device="cuda").bfloat16()
        probes.draft(llm).model.layers[0].mlp(x)
    return probes.dflash_features(llm), kernels, head_errors_before_and_after_a_reload(llm)


@gpu
def test_dflash2(tmp_path):
    twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    draft = speculation("dflash", 5, model=published.dflash2(tmp_path / "draft", FEATURES))
    run = run_engine(
        tmp_path, REQUESTS, speculative_config=draft, probe=features_kernels_and_head_errors
    )
    assert_the_target_is_unchanged(run, twin, tmp_path)
    features, kernels, errors = run.probed
    assert_features(features, twin)
    assert "dense_streaming" in kernels
    assert all(0.05 < error < 0.13 for error in errors), errors


@pytest.mark.cpu
def test_the_five_features_without_a_draft(tmp_path):
    twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    probe = functools.partial(probes.target_features, (2, 6, 10, 11, 13))
    assert_features(run_engine(tmp_path, unequal_prompts(5), probe=probe).probed, twin)


@pytest.mark.parametrize("kind", ["llama", pytest.param("sensenova", marks=[gpu, full])])
def test_ngram(kind, tmp_path):
    plan = {"start": 2, "end": 6, "eval_count": 2}
    if kind == "llama":
        twin = oracle.copy_out(families.write_model("llama", tmp_path), plan)
    else:
        twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    requests = [MISLEADS_NGRAMS, *unequal_prompts(40, steps=12)]
    draft = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    args = {"speculative_config": draft, "hf_overrides": {"loop_settings": plan}}
    run = run_engine(tmp_path, requests, probe=probes.draft_counts, **args)

    assert_match(run.answers, oracle.answer(twin, requests, tokens=run.tokens))
    drafted, accepted = run.probed
    assert drafted > accepted > 0
