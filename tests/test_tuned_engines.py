"""One engine for each feature on a Hopper GPU, with vLLM's default kernels and graphs.

Each must match its oracle, log its tuned paths as on, and launch their kernels.
"""

import functools
import re
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import vllm_loop_plugin
from tests.families.sensenova import test_drafts
from tests.quantization.fp4 import test_experts_engine
from tests.quantization.svdquant import test_engine as test_nunchaku_engine
from tests.speech import test_talker
from tests.support import (
    HAS_GPU,
    families,
    family_goldens,
    goldens,
    nunchaku,
    omni,
    oracle,
    paths,
    probes,
    published,
)
from tests.support import quantize as q
from tests.support.engine import answer, run_engine
from tests.support.paths import LINEAR_16_BIT, SENSENOVA
from tests.support.requests import (
    BF16_LIMIT,
    assert_match,
    assert_within,
    distance,
    distances,
    unequal_prompts,
)
from tests.support.talker_engine import on_talker_with_log
from vllm_loop_plugin.quantization.svdquant.format import Scheme

pytestmark = [
    pytest.mark.engine,
    pytest.mark.gpu,
    pytest.mark.smoke,
    pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="Hopper"),
]

REQUESTS = unequal_prompts(200, 11)
ROUTERS = {"route_few", "merge_and_project", "merge_and_average"}
DECODING = {"deltanet_decode", "attention_decode", "attention_merge"}
CAN_SLEEP = {"enable_sleep_mode": True}


class Seen(NamedTuple):
    kernels: set[str]
    answers: list
    refreshes: int  # of DeltaNet's metadata, once it is trusted
    reloaded: list | None
    of_one_token: set[str]  # the kernels of a request whose steps have one token each


def watch(llm, requests=REQUESTS):
    """Answers again, and then once more after a reload if the engine can sleep."""
    state = llm.collective_rpc(lambda worker: worker.model_runner.model_state)[0]
    refreshes = []
    if getattr(state, "_refreshes_to_prove", None) == 0:
        refresh = state._refresh
        state._refresh = lambda *args: refreshes.append(refresh(*args))
    with probes.recording_kernels() as kernels:
        again = answer(llm, requests)[0]
    with probes.recording_kernels() as of_one_token:
        answer(llm, unequal_prompts(1, decode_only=True))
    can_sleep = llm.model_config.enable_sleep_mode
    reloaded = probes.after_sleep_and_reload(llm, requests) if can_sleep else None
    return Seen(kernels, again, len(refreshes), reloaded, of_one_token)


def assert_tuned(run, on, kernels):
    assert paths.logged(run.log) == (on, {})
    assert kernels - run.probed.kernels == set()
    if "fused SiLU" in on:
        unfused = re.compile("act_and_mul|silu", re.I)
        assert not any(map(unfused.search, run.probed.of_one_token))
        # The pattern does find it: only the FP4 kernels fuse it in a prefill too.
        assert "fp4_mid_tokens" in kernels or any(map(unfused.search, run.probed.kernels))
    assert (run.probed.refreshes > 0) == ("steady decode" in on)


def assert_a_reload_changes_nothing(run):
    noise = max(distances(run.probed.answers, run.answers).values())  # of a kernel's order of sums
    assert_match(run.probed.reloaded, run.answers, limit=2 * noise)


@pytest.mark.parametrize("name", family_goldens.CASES)
def test_a_published_family(name, tmp_path):
    requests, expected = family_goldens.requests_and_answers(name, "default")
    probe = functools.partial(watch, requests=requests)
    folder = family_goldens.write_case(name, tmp_path)
    run = run_engine(folder, requests, probe=probe, max_model_len=256, **CAN_SLEEP)
    assert_match(run.answers, expected, family_goldens.BF16_LIMIT)
    assert_match(run.probed.reloaded, expected, family_goldens.BF16_LIMIT)
    on = paths.RAVEN if name in family_goldens.RAVENS else paths.FUSED_LLAMA
    assert paths.logged(run.log) == (on, {})
    kernels = {"dense_streaming", "add_and_norm", "rotate", "attention_decode", "attention_merge"}
    assert kernels - run.probed.kernels == set()


def test_sensenova(tmp_path):
    """The probe's prompts are together long enough for one-pass routing."""
    goldens.write_case("release", tmp_path)
    crowd = unequal_prompts(1000, 990, 980, 970, decode_only=True)
    probe = functools.partial(watch, requests=crowd)
    run = run_engine(
        tmp_path, goldens.requests("release"), probe=probe, max_num_batched_tokens=4096
    )
    assert_within(goldens.errors("release", *run.answers), BF16_LIMIT)
    kernels = {"route_few", "route_one_pass", "merge_and_average", "dense_streaming", *DECODING}
    assert_tuned(run, SENSENOVA | {LINEAR_16_BIT}, kernels)


def test_sensenova_after_a_prefix_hit(tmp_path):
    twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    (first,) = unequal_prompts(600, steps=12, decode_only=True)
    second = replace(first, prompt=[*first.prompt[:590], *range(30)])
    run = run_engine(tmp_path, [second], earlier=[first], probe=watch, **CAN_SLEEP)
    assert run.cached_tokens[0] >= 512
    assert_match(run.answers, oracle.answer(twin, [second]))
    assert_tuned(run, SENSENOVA | {LINEAR_16_BIT}, DECODING)
    assert_match(run.probed.reloaded, oracle.answer(twin, REQUESTS))


@pytest.mark.parametrize(
    ("layout", "on", "kernels"),
    [
        ("nvfp4_w4a16", {"NVFP4 linear kernels"}, {"w4_few_tokens", "fp4_mid_tokens"}),
        ("awq", {"AWQ kernels", "INT4 embedding"}, {"w4_few_tokens", "many_tokens", "look_up"}),
    ],
    ids=["nvfp4", "awq"],
)
def test_sensenova_in_4_bits(layout, on, kernels, tmp_path):
    twin = oracle.sensenova(tmp_path, published.WRITERS[layout](tmp_path))
    run = run_engine(tmp_path, REQUESTS, probe=watch, **CAN_SLEEP)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))
    assert_tuned(run, SENSENOVA | on, ROUTERS | DECODING | kernels)
    assert_a_reload_changes_nothing(run)


def test_sensenova_with_mtp(tmp_path):
    twin = oracle.sensenova(goldens.write_case("release", tmp_path))
    requests, draft = test_drafts.REQUESTS, test_drafts.speculation("mtp", 2)
    probe = functools.partial(watch, requests=requests[:2])
    run = run_engine(tmp_path, requests, probe=probe, speculative_config=draft)
    test_drafts.assert_the_target_is_unchanged(run, twin, tmp_path)
    kernels = {"route_few", "dense_streaming", "w4_few_tokens", *DECODING}  # the draft's head
    assert_tuned(run, SENSENOVA | {LINEAR_16_BIT, "4-bit draft head"}, kernels)


def test_a_looped_moe_in_nvfp4(tmp_path):
    plan, model = test_experts_engine.PLAN, families.write_model("qwen3_moe", tmp_path)
    rules = {"up_proj": q.nvfp4("modelopt", 6.4e-4), "_proj": q.nvfp4("modelopt")}
    dense = q.quantize_folder(tmp_path, rules, q.modelopt_config(ignore=["lm_head", "*.mlp.gate"]))
    twin = oracle.copy_out(test_experts_engine.twin_of(model, dense, tmp_path / "twin"), plan)
    flags = CAN_SLEEP | {"quantization": "loop_fp4", "hf_overrides": {"loop_settings": plan}}
    run = run_engine(tmp_path, REQUESTS, probe=watch, **flags)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))
    on = {"NVFP4 linear kernels", "NVFP4 expert kernels"}
    assert_tuned(run, on, {"w4_few_tokens", "fp4_experts"})
    assert_a_reload_changes_nothing(run)


def test_svdquant(tmp_path):
    rules = {"_proj": nunchaku.quantizer(Scheme.INT4, shares=test_nunchaku_engine.TOGETHER)}
    twin = test_nunchaku_engine.write("llama", tmp_path, rules, {})
    run = run_engine(tmp_path, REQUESTS, probe=watch, **CAN_SLEEP)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))
    assert_tuned(run, {"SVDQuant int4 kernels (W4A16)"}, {"w4_few_tokens", "many_tokens"})
    assert_a_reload_changes_nothing(run)


def test_minicpm3(tmp_path):
    model = families.write_model("minicpm3", tmp_path, num_hidden_layers=2)
    run = run_engine(tmp_path, REQUESTS, probe=watch, long_prefill_token_threshold=100)
    assert_match(run.answers, oracle.answer(model, REQUESTS))
    assert_tuned(run, {"latent cache (FlashAttention 3)", "fused layers"}, {"dense_few_tokens"})


def speak(fields, codes, llm):
    (speech,) = test_talker.staggered(llm, [fields], [codes])
    with probes.recording_kernels() as kernels:
        vllm_loop_plugin.speak(llm, fields)
    return speech, kernels


def test_the_talker(tmp_path):
    fields = {"input": "Hello there.", "max_frames": 18}
    spoken = omni.say(fields["input"], omni.turn(omni.USER, "Read this aloud."), 18)
    work = functools.partial(speak, fields, spoken.codes)
    (speech, kernels), log = on_talker_with_log(omni.write_checkpoint(tmp_path), work)

    errors = {
        name: distance(speech.trace[name][: len(expected)], expected)
        for name, expected in spoken._asdict().items()
        if name.endswith("_logits")
    }
    assert_within(
        errors | {"audio": distance(torch.tensor(speech.audio), spoken.audio)}, BF16_LIMIT
    )
    parts = ("backbone", "sampling", "code predictor", "Code2Wav")
    assert paths.logged(log) == ({"one CUDA graph per frame", *(f"fused {p}" for p in parts)}, {})
    assert {
        "dense_few_tokens",
        "apply_rope",
        "expand",
        "attend",
        "draw",
        "convolve",
    } - kernels == set()
