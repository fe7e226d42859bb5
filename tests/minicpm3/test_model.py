"""MiniCPM3 in a real engine, against transformers."""

import copy
import functools
import json
from dataclasses import replace

import peft
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support import HAS_GPU, families, oracle, paths, probes
from tests.support import quantize as q
from tests.support.engine import CHUNKS_OF_64, TWO_RANKS, TWO_STAGES, run_engine
from tests.support.requests import (
    BF16_LIMIT,
    FP32_LIMIT,
    MISLEADS_NGRAMS,
    assert_match,
    assert_no_noisier,
    distances,
    unequal_prompts,
)
from tests.support.server import serve

pytestmark = pytest.mark.engine
cpu, gpu, full = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.full

REQUESTS = unequal_prompts(150, 37)


def write(folder, **changes):
    """As published: one pickle, no `factor`, and here inner norms that feel their epsilon."""
    model = families.write_model("minicpm3", folder, **{"num_hidden_layers": 2} | changes)
    for name, parameter in model.named_parameters():
        if "q_a_proj" in name or "kv_a_proj" in name:
            parameter.data[:256] *= 2**-9  # the rotated rows stay
    (folder / "model.safetensors").unlink()
    tensors = {name: t.bfloat16() for name, t in model.named_parameters()}
    torch.save(tensors, folder / "pytorch_model.bin")
    rope = {key: value for key, value in model.config.rope_parameters.items() if key != "factor"}
    q.update_config(folder, rope_parameters=rope)
    return model


@pytest.mark.parametrize(
    "args",
    [
        pytest.param({"dtype": "float32"}, id="cpu", marks=cpu),
        pytest.param({}, id="fa3", marks=gpu),
        pytest.param({"attention_backend": "TRITON_MLA"}, id="triton", marks=gpu),
    ],
)
def test_prefill_decode_and_a_long_prefill_after_a_prefix_hit(args, tmp_path):
    model, (first,) = write(tmp_path), unequal_prompts(300, decode_only=True)
    longer = replace(first, prompt=first.prompt + unequal_prompts(600)[0].prompt[::-1])
    requests = [longer, *REQUESTS]
    args = args | {"worker_extension_cls": "tests.support.short_chunks.Extension"}
    run = run_engine(tmp_path, requests, earlier=[first], probe=probes.cached_values, **args)

    assert run.cached_tokens[0] >= 256
    assert run.probed == 2 * 288
    assert_match(run.answers, oracle.answer(model, requests), BF16_LIMIT if HAS_GPU else FP32_LIMIT)
    for norm in ("q_a_layernorm", "kv_a_layernorm"):
        wrong = copy.deepcopy(model)
        for layer in wrong.model.layers:
            getattr(layer.self_attn, norm).variance_epsilon = 1e-5
        errors = distances(run.answers[1:], oracle.answer(wrong, REQUESTS))
        assert min(errors.values()) > 3 * BF16_LIMIT


@pytest.mark.parametrize(
    ("changes", "args"),
    [
        pytest.param({"q_lora_rank": None}, {}, id="plain-queries"),
        pytest.param({"tie_word_embeddings": False}, {"dtype": "float16"}, id="fp16", marks=full),
        pytest.param({}, TWO_RANKS, id="tp2", marks=full),
        pytest.param({}, TWO_STAGES, id="pp2", marks=[cpu, full]),
    ],
)
def test_chunked_prefill(changes, args, tmp_path):
    model = write(tmp_path, **changes)
    run = run_engine(tmp_path, REQUESTS, **CHUNKS_OF_64, **args)
    assert_match(run.answers, oracle.answer(model, REQUESTS))
    assert paths.has_latent_cache(run.log)


@gpu
def test_an_fp8_cache(tmp_path):
    model = write(tmp_path)
    run = run_engine(tmp_path, REQUESTS, **CHUNKS_OF_64, kv_cache_dtype="fp8")
    assert "latent cache (Triton)" in paths.logged(run.log).on
    noisy = oracle.with_fp8_noise(model, outputs_of="kv_a_layernorm|q_b_proj")
    assert_no_noisier(run.answers, *(oracle.answer(twin, REQUESTS) for twin in (model, noisy)))


@full
def test_ngram(tmp_path):
    model, requests = write(tmp_path), [MISLEADS_NGRAMS, *unequal_prompts(40, 9, steps=12)]
    draft = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    run = run_engine(tmp_path, requests, speculative_config=draft, probe=probes.draft_counts)
    assert_match(run.answers, oracle.answer(model, requests, tokens=run.tokens))
    drafted, accepted = run.probed
    assert drafted > accepted > 0


@full
def test_input_embeddings_are_used_as_given(tmp_path):
    model, (request,) = write(tmp_path), unequal_prompts(20, decode_only=True)
    embeddings = 12 * model.model.embed_tokens.weight.data[request.prompt]
    embedded = replace(request, embeddings=embeddings.bfloat16())
    run = run_engine(tmp_path, [embedded], enable_prompt_embeds=True)
    assert_match(run.answers, oracle.answer(model, [request]))


def test_fp4_weights_in_every_projection(tmp_path):
    twin = families.write_model("minicpm3", tmp_path, num_hidden_layers=2)
    dense = q.quantize_folder(tmp_path, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    twin.load_state_dict(dense, strict=False)
    run = run_engine(tmp_path, REQUESTS, quantization="loop_fp4", **CHUNKS_OF_64)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))


def write_fp8(folder, modules, config):
    twin = families.write_model("minicpm3", folder, num_hidden_layers=2)
    # With this scale an input of 1 is rounded as badly as any.
    dense = q.quantize_folder(folder, {modules: q.fp8(input_scale=1 / 17)}, config)
    twin.load_state_dict(dense, strict=False)
    return twin


@gpu
def test_fp8_weights_in_every_projection(tmp_path):
    twin = write_fp8(tmp_path, "_proj", {"quant_method": "fp8", "activation_scheme": "static"})
    w8a16 = {"linear_backend_per_quant": {"fp8_w8a8": "marlin"}}
    run = run_engine(tmp_path, REQUESTS, kernel_config=w8a16, **CHUNKS_OF_64)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))
    assert paths.has_latent_cache(run.log)


@gpu
def test_fp8_inputs_of_kv_b_proj_add_only_their_rounding(tmp_path):
    others = ["lm_head", "*.mlp.*", "*.q_a_proj", "*.q_b_proj", "*.kv_a_proj_with_mqa", "*.o_proj"]
    twin = write_fp8(tmp_path, "kv_b_proj", q.modelopt_config("FP8", others))
    run = run_engine(tmp_path, REQUESTS, long_prefill_token_threshold=100)  # both forms
    noisy = oracle.with_fp8_noise(twin, inputs_of="kv_b_proj")
    assert_no_noisier(run.answers, *(oracle.answer(model, REQUESTS) for model in (twin, noisy)))
    assert paths.has_latent_cache(run.log)


@gpu
def test_gptq_weights_in_every_projection(tmp_path):
    twin = families.write_model("minicpm3", tmp_path, num_hidden_layers=2, hidden_size=640)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    twin.load_state_dict(q.quantize_folder(tmp_path, {"_proj": q.gptq}, config), strict=False)
    run = run_engine(tmp_path, REQUESTS, **CHUNKS_OF_64)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))
    assert paths.has_latent_cache(run.log)


def test_a_peft_adapter_on_all_eight_projections(tmp_path):
    model = families.write_model("minicpm3", tmp_path, num_hidden_layers=2)
    plain = unequal_prompts(70, decode_only=True)
    without = oracle.answer(model, plain)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    factors = [parameter for name, parameter in adapted.named_parameters() if "lora_B" in name]
    assert len(factors) == 2 * 8
    for factor in factors:
        torch.nn.init.normal_(factor, std=0.15)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = oracle.answer(adapted.merge_and_unload(), plain)

    requests = [*plain, replace(plain[0], adapter=str(tmp_path / "adapter"))]
    run = run_engine(tmp_path, requests, enable_lora=True, max_lora_rank=8)
    assert_match(run.answers, without + merged)
    assert min(distances(without, merged).values()) > 3 * BF16_LIMIT
    assert "an adapter" in paths.logged(run.log).off["latent cache"]


def test_the_openai_client_gets_the_same_calls_streamed_and_whole(tmp_path):
    families.write_model("minicpm3", tmp_path, num_hidden_layers=1)
    calls = 'find(from="a(b)")\nbook(seats=[1, -2], window=true)'
    text = f"<|thought_start|>Hm<|thought_end|><|tool_call_start|>\n{calls}\n<|tool_call_end|>Done"
    request = {
        "messages": [{"role": "user", "content": "Go"}],
        "tools": [{"type": "function", "function": {"name": name}} for name in ("find", "book")],
        # Random weights write nothing to parse, so a grammar dictates it, a byte at a time.
        "extra_body": {"structured_outputs": {"choice": [text]}},
    }
    with serve(tmp_path, enable_auto_tool_choice=True, tool_call_parser="minicpm3") as server:
        create = functools.partial(server.client.chat.completions.create, model=server.model)
        whole, state = create(**request), ChatCompletionStreamState()
        for chunk in create(**request, stream=True):
            state.handle_chunk(chunk)

    for (choice,) in (whole.choices, state.current_completion_snapshot.choices):
        functions = [call.function for call in choice.message.tool_calls]
        assert [(function.name, json.loads(function.arguments)) for function in functions] == [
            ("find", {"from": "a(b)"}),
            ("book", {"seats": [1, -2], "window": True}),
        ]
        assert (choice.message.content, choice.finish_reason) == ("Done", "tool_calls")
