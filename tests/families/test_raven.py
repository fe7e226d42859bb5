"""Huginn and its retrofits beyond the goldens: the random state, other sizes, adapters, configs."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from vllm import SamplingParams

from tests.support import family_goldens as goldens
from tests.support import oracle, raven
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model
from tests.support.engine import TWO_RANKS, run_engine
from tests.support.requests import assert_match, distances, unequal_prompts
from vllm_loop_plugin.families.raven.initial_state import initial_state
from vllm_loop_plugin.loop.family import plan_of

engine, full = pytest.mark.engine, pytest.mark.full
PLAIN = ["lm_head", "*.proj", "*.fc", "*.adapter"]
SHORT = {"max_model_len": 256}


def write(name, folder, **changes):
    """The oracle's first three arguments."""
    goldens.write_case(name, folder, **changes)
    return name, q.read_config(folder), oracle.read_tensors(folder)


@pytest.mark.parametrize("name", goldens.RAVENS)
def test_the_oracle_gives_the_publishers_outputs(name, tmp_path):
    requests, expected = goldens.requests_and_answers(name, "default")
    assert_match(raven.answer(*write(name, tmp_path), requests), expected, goldens.FP32_LIMIT)


def test_the_initial_state_has_the_published_distribution():
    ids, positions = torch.arange(600) % 20, torch.arange(600) // 20
    state = initial_state(ids, positions, 1000, deviation=2) / 2
    drawn = torch.nn.init.trunc_normal_(torch.empty(600_000), a=-3, b=3)
    shares = torch.tensor([0.001, 0.02, 0.16, 0.5, 0.84, 0.98, 0.999])
    torch.testing.assert_close(state.quantile(shares), drawn.quantile(shares), rtol=0, atol=0.03)
    assert 2.99 < state.abs().max() <= 3
    for rows in (state, state.T):  # neither two tokens nor two columns are alike
        assert torch.corrcoef(rows).fill_diagonal_(0).abs().max() < 6 / math.sqrt(rows.shape[1])


@engine
def test_a_random_state_depends_on_no_batch_chunk_or_prefix_hit(tmp_path):
    """With Huginn's head size, and a state that is as large beside the embedding as Huginn's."""
    sizes = {"n_embd": 288, "n_heads": 3, "num_key_value_heads": 3, "head_dim": 96}
    start = {"init_values": {"std": 0.08, "embed_scale": 8.0}, "mean_recurrence": 2}
    model = write("huginn", tmp_path, **sizes, **start)
    first, *others = unequal_prompts(200, 70, 9, decode_only=True)
    requests = [replace(first, prompt=[*first.prompt[:190], *range(30)]), *others]
    run = run_engine(tmp_path, requests, earlier=[first], long_prefill_token_threshold=64, **SHORT)

    def state_of(tokens):
        return initial_state(tokens, torch.arange(len(tokens)), 288, 0.64)

    assert run.cached_tokens[0] >= 128
    assert_match(run.answers, raven.answer(*model, requests, state_of), goldens.BF16_LIMIT)
    from_zeros = distances(run.answers, raven.answer(*model, requests))
    assert min(from_zeros.values()) > 3 * goldens.BF16_LIMIT


@engine
@full
def test_olmos_norms_with_one_kv_head_on_two_ranks_and_no_prelude(tmp_path):
    sizes = {"num_key_value_heads": 1, "n_layers_in_prelude": 0, "n_layers_in_coda": 2}
    model, requests = write("retrofit-olmo", tmp_path, **sizes), unequal_prompts(50, 9)
    run = run_engine(tmp_path, requests, **TWO_RANKS)
    assert_match(run.answers, raven.answer(*model, requests), goldens.BF16_LIMIT)


@engine
@full
def test_an_adapter_acts_on_every_visit(tmp_path):
    name, config, tensors = write("retrofit-llama", tmp_path)
    adapter, merged = {}, dict(tensors)
    for key in (key for key in tensors if key.split(".")[-2] in ("Wqkv", "fc", "proj", "adapter")):
        rows, columns = tensors[key].shape
        down, up = torch.randn(8, columns) / columns**0.5, 0.1 * torch.randn(rows, 8)
        stem = f"base_model.model.{key.removesuffix('.weight')}"
        adapter |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
        merged[key] = tensors[key] + up @ down
    (folder := tmp_path / "adapter").mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    targets = {"r": 8, "lora_alpha": 8, "target_modules": ["Wqkv", "fc", "proj", "adapter"]}
    (folder / "adapter_config.json").write_text(json.dumps(targets))

    plain = unequal_prompts(70, decode_only=True)
    requests = [*plain, replace(plain[0], adapter=str(folder))]
    run = run_engine(tmp_path, requests, enable_lora=True, max_lora_rank=8)
    without, adapted = (raven.answer(name, config, each, plain) for each in (tensors, merged))
    assert_match(run.answers, without + adapted, goldens.BF16_LIMIT)
    assert min(distances(without, adapted).values()) > 3 * goldens.BF16_LIMIT


@engine
@full
def test_nvfp4_weights(tmp_path):
    name, config, _ = write("huginn", tmp_path)
    rules = {r"Wqkv|\.fc|\.proj|adapter": q.nvfp4("modelopt")}
    dense = q.quantize_folder(tmp_path, rules, q.modelopt_config())
    run = run_engine(tmp_path, requests := unequal_prompts(50, 9), **SHORT)
    assert "NVFP4 linear kernels" in run.log
    assert_match(run.answers, raven.answer(name, config, dense, requests), goldens.BF16_LIMIT)


def test_weights_are_loaded_once_under_the_publishers_names(tmp_path):
    *_, tensors = write("huginn", tmp_path)
    model = load_model(tmp_path, hf_overrides={"mean_recurrence": 32}, **SHORT)
    assert dict(model.named_parameters()).keys() == tensors.keys() - {"freqs_cis", "lm_head.weight"}


@pytest.mark.parametrize(
    ("name", "stored", "ends"),
    [
        ("retrofit-llama", None, None),
        ("retrofit-olmo", [65505, 65508], None),
        ("retrofit-llama", [65505, 257], [257]),  # as a fine-tuned model may have added
        ("huginn", [65505, 65508], [65505, 65508]),
    ],
)
def test_a_retrofit_does_not_stop_on_huginns_end_tokens(name, stored, ends, tmp_path):
    write(name, tmp_path)
    if stored:
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stored}))
    model_config = engine_config(tmp_path, **SHORT).model_config
    tokenizers_end, params = 258, SamplingParams()
    params.update_from_generation_config(model_config.try_get_generation_config(), tokenizers_end)
    assert params.all_stop_token_ids == {tokenizers_end, *(ends or ())}


@engine
@full
def test_a_retrofit_stops_on_its_tokenizers_end_token(tmp_path):
    write("retrofit-llama", tmp_path)
    assert run_engine(tmp_path, unequal_prompts(3), probe=finish_reason).probed == ("stop", [256])


def finish_reason(llm):
    """`min_tokens` masks every end token, which fails for one beyond the vocabulary."""
    params = SamplingParams(min_tokens=1, max_tokens=9, logit_bias={256: 100}, temperature=0)
    (output,) = llm.generate("Hi", params)[0].outputs
    return output.finish_reason, list(output.token_ids[1:])


@engine
@full
@pytest.mark.cpu
def test_ranks_that_do_not_divide_the_vocabulary(tmp_path):
    sizes = {"n_embd": 192, "n_heads": 3, "num_key_value_heads": 3, "intermediate_size": 384}
    model, requests = write("huginn", tmp_path, **sizes), unequal_prompts(30)
    run = run_engine(tmp_path, requests, tensor_parallel_size=3, **SHORT)
    assert_match(run.answers, raven.answer(*model, requests), goldens.BF16_LIMIT)


@pytest.mark.parametrize("owner", ["attn", "attn.Wqkv"])
def test_every_visit_has_the_checkpoints_cache_scales(owner, tmp_path):
    write("huginn", tmp_path)
    q.quantize_folder(tmp_path, {"Wqkv": q.nvfp4("modelopt")}, q.modelopt_config(ignore=PLAIN))
    layers = ("prelude.0", "core_block.0", "core_block.1", "coda.0")
    scales = {
        f"transformer.{layer}.{owner}.{kind}_scale": torch.tensor(0.25 * (1 + index))
        for index, layer in enumerate(layers)
        for kind in "kv"
    }
    q.replace_tensors(tmp_path, oracle.read_tensors(tmp_path) | scales)
    visits = load_model(tmp_path, kv_cache_dtype="fp8", **SHORT).transformer.layers
    assert [visit.attn.attn._v_scale_float for visit in visits] == [0.25, *[0.5, 0.75] * 4, 1]


@pytest.mark.parametrize("scaling", [None, {"rope_type": "linear", "factor": 2.0}])
def test_another_rope_scaling_keeps_the_stored_theta(scaling, tmp_path):
    write("retrofit-llama", tmp_path)
    config = engine_config(tmp_path, hf_overrides={"rope_scaling": scaling}).model_config.hf_config
    assert config.rope_parameters == {"rope_theta": 5e5} | (scaling or {"rope_type": "default"})


def test_long_rope_is_refused_by_name(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
    write("retrofit-llama", tmp_path, rope_scaling=rope)
    with pytest.raises(ValueError, match="LongRoPE is not built"):
        engine_config(tmp_path, **SHORT)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_parallel_size": 3}, "its MLP has 256 values"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "does not split it"),
    ],
)
def test_refused_flags(flags, message, tmp_path):
    write("huginn", tmp_path, n_embd=192, n_heads=3, num_key_value_heads=3)
    with pytest.raises(ValueError, match=message):
        engine_config(tmp_path, **flags, **SHORT)


def test_overrides_keep_the_rest_of_the_stored_config(tmp_path):
    write("retrofit-llama", tmp_path)
    overrides = {"init_values": {"std": 0.5}, "mean_recurrence": 2}
    config = engine_config(tmp_path, hf_overrides=overrides).model_config.hf_config
    assert config.init_values == {"std": 0.5, "embed_scale": 1}
    assert plan_of(config).visits == (0, 1, 2, 1, 2, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mean_recurrence": 0}, "mean_recurrence is 0. Set it to an integer from 1 to 511"),
        ({"mean_recurence": 8}, "Did you mean 'mean_recurrence'"),
        ({"init_values": {"std": -1}}, "init_values.std is -1"),
        ({"init_values": {"sdt": 0}}, "unknown key 'sdt' .* Did you mean 'std'"),
        ({"num_steps": 8}, "num_steps is 8. Set mean_recurrence instead"),
        ({"init_scale": 0}, "init_scale is 0. Set init_values.std instead"),
        ({"exit_threshold": "auto"}, "every token runs all passes"),
        ({"rope_theta": 1e4}, "Huginn reads rope_base"),
        ({"init_values": 0}, "init_values is 0. Set it to a JSON object"),
        ({"injection_type": "add"}, "injection_type is 'add'. .* only with 'linear'"),
        ({"cache_lookup_strategy": "compress-s4"}, "cache_lookup_strategy is 'compress-s4'"),
        ({"num_key_value_heads": 1}, "qk_bias is True. It has no form for 1 KV heads"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, "no scaling of RoPE"),
        ({"loop_settings": {"slices": [[0, 2]]}}, "loop of its own. Set mean_recurrence"),
    ],
)
def test_invalid_overrides(overrides, message, tmp_path):
    write("huginn", tmp_path)
    with pytest.raises(ValueError, match=message):
        engine_config(tmp_path, hf_overrides=overrides, **SHORT)


def test_a_retrofit_needs_its_base_models_rope(tmp_path):
    write("retrofit-olmo", tmp_path, rope_theta=None)
    with pytest.raises(ValueError, match=r"rope_theta is None\. Set it to that of the model"):
        engine_config(tmp_path)
    config = engine_config(tmp_path, hf_overrides={"rope_theta": 1e4}).model_config.hf_config
    assert config.rope_parameters == {"rope_type": "default", "rope_theta": 1e4}


def test_prompt_embeddings_need_a_state_of_zeros(tmp_path):
    write("huginn", tmp_path)
    assert engine_config(tmp_path, enable_prompt_embeds=True, **SHORT)
    random = {"hf_overrides": {"init_values": {"std": 0.01}}}
    with pytest.raises(ValueError, match="id seeds its initial state"):
        engine_config(tmp_path, enable_prompt_embeds=True, **random, **SHORT)
