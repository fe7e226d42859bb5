"""vLLM's features that touch a visit's cache or a shared layer, for both kinds of looped model."""

from dataclasses import replace

import peft
import pytest
import torch
import transformers
from vllm import EngineArgs

from tests.support import HAS_GPU, families, goldens, oracle, published
from tests.support import quantize as q
from tests.support.engine import run_engine
from tests.support.requests import (
    BF16_LIMIT,
    assert_match,
    assert_no_noisier,
    distances,
    unequal_prompts,
)

pytestmark = pytest.mark.engine

PLAN = {"start": 1, "end": 4, "eval_count": 2}


@pytest.fixture(params=["sensenova", "llama"])
def kind(request):
    return request.param


def write(kind, folder):
    """Returns the model unlooped in transformers, and a way from its tensors to the oracle."""
    if kind.startswith("llama"):
        model = families.write_model("llama", folder)
        plan = PLAN | {"scale": 0.5} if kind == "llama-scaled" else PLAN
        q.update_config(folder, loop_settings=plan)
        return model, lambda: oracle.copy_out(model, plan)
    if kind in published.WRITERS:
        tensors = published.WRITERS[kind](folder)
    else:
        tensors = oracle.read_tensors(goldens.write_case("release", folder))
    unlooped = {"start": 0, "end": 1, "eval_count": 1}
    model = oracle.sensenova(folder, tensors, loop_settings=unlooped, mhc=None)
    assert isinstance(model, transformers.Qwen3_5ForConditionalGeneration)
    return model, lambda: oracle.sensenova(folder, tensors | model.state_dict())


def test_a_prefix_hit_of_several_blocks(kind, tmp_path):
    _, twin = write(kind, tmp_path)
    (first,) = unequal_prompts(600, decode_only=True)
    second = replace(first, prompt=[*first.prompt[:590], *range(30)])
    run = run_engine(tmp_path, [second], earlier=[first])
    assert run.cached_tokens[0] >= 512
    assert_match(run.answers, oracle.answer(twin(), [second]))


@pytest.mark.cpu  # the counts of blocks are the CPU engine's
def test_a_preempted_request(kind, tmp_path):
    _, twin = write(kind, tmp_path)
    requests = unequal_prompts(250, 245, 240, steps=24, decode_only=True)
    # Room for the three prompts and no more: two blocks each, or one in each of four groups.
    blocks = {"llama": 7, "sensenova": 13}[kind]
    run = run_engine(tmp_path, requests, max_model_len=320, num_gpu_blocks_override=blocks)
    assert run.preemptions > 0
    assert_match(run.answers, oracle.answer(twin(), requests))


@pytest.mark.parametrize(
    "kind",
    [
        "sensenova",
        "llama",
        "llama-scaled",
        pytest.param("llama-backend", marks=[pytest.mark.cpu, pytest.mark.full]),
        pytest.param("awq", marks=pytest.mark.gpu),
        pytest.param("nvfp4_w4a16", marks=[pytest.mark.gpu, pytest.mark.full]),
    ],
)
def test_a_peft_adapter_acts_on_every_visit(kind, tmp_path):
    model, twin = write(kind, tmp_path)
    plain = unequal_prompts(70, decode_only=HAS_GPU)
    without = oracle.answer(twin(), plain)
    targets = r".*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)"
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.15)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload()
    merged = oracle.answer(twin(), plain)

    requests = [*plain, replace(plain[0], adapter=str(tmp_path / "adapter"))]
    options = {"enable_lora": True, "max_lora_rank": 8}
    if kind == "llama-backend":  # where 0.36 runs it by default
        options["model_impl"] = "transformers"
    if kind in published.WRITERS and hasattr(EngineArgs, "enable_lora_embedding_modules"):
        options["enable_lora_embedding_modules"] = True  # wraps the packed tables, as 0.32 does
    run = run_engine(tmp_path, requests, **options)
    assert_match(run.answers, without + merged)
    assert min(distances(without, merged).values()) > 3 * BF16_LIMIT


@pytest.mark.gpu
def test_weights_offloaded_to_the_cpu(kind, tmp_path):
    _, twin = write(kind, tmp_path)
    requests = unequal_prompts(90, 11)
    run = run_engine(tmp_path, requests, cpu_offload_gb=0.006)  # about half of the layers
    assert "CPU offloaded parameters" in run.log
    assert_match(run.answers, oracle.answer(twin(), requests))


@pytest.mark.gpu
def test_an_fp8_cache(kind, tmp_path):
    _, twin = write(kind, tmp_path)
    requests = unequal_prompts(90, 11)
    run = run_engine(tmp_path, requests, kv_cache_dtype="fp8")
    noisy = oracle.with_fp8_noise(twin(), outputs_of="[qkv]_proj")
    assert_no_noisier(run.answers, *(oracle.answer(model, requests) for model in (twin(), noisy)))
