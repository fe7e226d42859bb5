"""Nunchaku checkpoints in a real engine, against their dense twins in transformers."""

from dataclasses import replace

import peft
import pytest
from safetensors.torch import load_file

from tests.families.sensenova.test_drafts import MTP, assert_head
from tests.quantization.svdquant.test_layers import FOUR_BITS
from tests.support import HAS_GPU, families, goldens, oracle, paths
from tests.support.engine import TWO_RANKS, run_engine
from tests.support.nunchaku import quantize_folder, quantizer
from tests.support.requests import (
    BF16_LIMIT,
    FP32_LIMIT,
    Request,
    assert_match,
    distances,
    unequal_prompts,
)
from vllm_loop_plugin.quantization.svdquant.format import Scheme

pytestmark = pytest.mark.engine
full = pytest.mark.full

REQUESTS = unequal_prompts(90, 11)
# In FP32, even a slightly wrong cut would show.
EXACT, LIMIT = ({}, BF16_LIMIT) if HAS_GPU else ({"dtype": "float32"}, FP32_LIMIT)
TOGETHER = ("smoothing", "down")


def write(family, folder, rules, stored, **sizes):
    twin = families.write_model(family, folder, **{"num_hidden_layers": 2} | sizes)
    twin.load_state_dict(quantize_folder(folder, rules, {"rank": 16} | stored), strict=False)
    return twin


@pytest.mark.parametrize("args", [{}, pytest.param(TWO_RANKS, marks=full)], ids=["tp1", "tp2"])
def test_a_llama_whose_projections_differ_in_smoothing_and_branch(args, tmp_path):
    """One KV head, which two ranks share; an MLP that they cut inside Nunchaku's tiles."""
    rules = {r"1\.mlp": quantizer(Scheme.AWQ), "_proj": quantizer(Scheme.INT4)}
    sizes = {"num_key_value_heads": 1, "intermediate_size": 384, "attention_bias": True}
    twin = write("llama", tmp_path, rules, {"awq_layers": ("model.layers.1.mlp",)}, **sizes)
    run = run_engine(tmp_path, REQUESTS, **EXACT, **args)
    assert_match(run.answers, oracle.answer(twin, REQUESTS), LIMIT)
    assert paths.considered(run.log) >= {"SVDQuant int4 kernels (W4A16)", "AWQ kernels (W4A16)"}


@full
def test_four_bit_activations_add_noise_to_a_looped_model(tmp_path):
    plan = {"start": 1, "end": 2, "eval_count": 2}
    rules = {"_proj": quantizer(Scheme.NVFP4, shares=TOGETHER)}
    twin = oracle.copy_out(write("qwen3", tmp_path, rules, {"precision": "nvfp4"}), plan)
    run = run_engine(tmp_path, REQUESTS, hf_overrides={"loop_settings": plan}, **FOUR_BITS)
    assert "SVDQuant nvfp4 kernels (W4A4)" in paths.considered(run.log)
    errors = distances(run.answers, oracle.answer(twin, REQUESTS)).values()
    assert BF16_LIMIT < min(errors) <= max(errors) < 0.3


@full
def test_minicpm3_reads_kv_b_proj_back_without_rounding_the_identity(tmp_path):
    rules = {"kv_b_proj": quantizer(Scheme.NVFP4), "_proj": quantizer(Scheme.AWQ)}
    stored = {"precision": "nvfp4", "awq_layers": ("re:(?!.*kv_b_proj)",)}
    twin = write("minicpm3", tmp_path, rules, stored)
    run = run_engine(tmp_path, REQUESTS, **EXACT, **FOUR_BITS)
    assert paths.has_latent_cache(run.log)
    assert_match(run.answers, oracle.answer(twin, REQUESTS), LIMIT)


@full
def test_qwen3_5_with_an_image(tmp_path):
    twin = families.write_model("qwen3_5", tmp_path)
    rules = {"layers.*proj": quantizer(Scheme.INT4, 32)}
    twin.load_state_dict(quantize_folder(tmp_path, rules, {}))
    requests = [*REQUESTS, *families.IMAGE_REQUESTS["qwen3_5"]]
    assert_match(run_engine(tmp_path, requests).answers, oracle.answer(twin, requests, tmp_path))


@full
def test_sensenova_keeps_its_routers_tower_and_mtp_head_dense(tmp_path):
    goldens.write_case("preview", tmp_path)
    rules = {"language_model.layers.*proj": quantizer(Scheme.INT4, 32, TOGETHER)}
    files = map(load_file, tmp_path.glob("*.safetensors"))  # the head has its own
    tensors = {name: tensor.clone() for file in files for name, tensor in file.items()}
    twin = oracle.sensenova(tmp_path, quantize_folder(tmp_path, rules, {}, tensors))
    requests = [Request(list(range(40)), steps=6)]
    run = run_engine(tmp_path, requests, **MTP)
    assert_match(run.answers, oracle.answer(twin, requests, tokens=run.tokens))
    assert_head(run.probed, twin, tensors)


@full
def test_an_adapter_in_a_compiled_engine(tmp_path):
    twin = write("qwen3", tmp_path, {"_proj": quantizer(Scheme.INT4)}, {})
    plain = unequal_prompts(40, decode_only=True)
    expected = oracle.answer(twin, plain)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(twin, lora)
    adapted.save_pretrained(tmp_path / "adapter")
    expected += oracle.answer(adapted, plain)
    assert min(distances(expected[:1], expected[1:]).values()) > 3 * BF16_LIMIT
    requests = [*plain, replace(plain[0], adapter=str(tmp_path / "adapter"))]
    args = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 2, "enforce_eager": False}
    assert_match(run_engine(tmp_path, requests, **args).answers, expected)
