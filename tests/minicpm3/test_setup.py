"""Which model and which attention MiniCPM3 gets, and what stops its start."""

import functools
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.support import families, oracle
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.minicpm3.backends import gather_context
from vllm_loop_plugin.minicpm3.choice import Latent, choose_attention, refuse_unsupported
from vllm_loop_plugin.minicpm3.dequantize import recover_weight


@pytest.fixture
def folder(tmp_path):
    families.write_model("minicpm3", tmp_path, num_hidden_layers=1)
    return tmp_path


def test_stock_runs_only_where_it_is_asked_for(folder, monkeypatch):
    def architecture():
        return engine_config(folder).model_config.architecture

    assert architecture() == "LatentMiniCPM3ForCausalLM"
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_MLA_DISABLE", "1")
        assert architecture() == "MiniCPM3ForCausalLM"
    monkeypatch.setattr(vllm, "__version__", "0.98.0")
    assert architecture() == "LatentMiniCPM3ForCausalLM"


def choose(folder, capability, backend, cache):
    config = engine_config(folder)
    config.attention_config.backend = backend and AttentionBackendEnum[backend]
    config.cache_config.cache_dtype = cache
    return choose_attention(config, Card(capability or 0))


@pytest.mark.parametrize(
    ("capability", "backend", "cache", "expected"),
    [
        (None, None, "auto", Latent.CPU_MLA),
        (None, None, "fp8", "--kv-cache-dtype is fp8"),
        (90, None, "auto", Latent.FLASH_ATTN_MLA),
        (90, None, "fp8", Latent.TRITON_MLA),
        (80, None, "auto", Latent.TRITON_MLA),
        (120, None, "auto", Latent.TRITON_MLA),
        (90, "FLASH_ATTN", "auto", "--attention-backend is FLASH_ATTN"),
        (90, "FLASH_ATTN_MLA", "auto", Latent.FLASH_ATTN_MLA),
        (86, "TRITON_MLA", "auto", Latent.TRITON_MLA),
        (89, "TRITON_MLA", "fp8", Latent.TRITON_MLA),
    ],
)
def test_the_choice_of_attention(capability, backend, cache, expected, folder):
    assert choose(folder, capability, backend, cache) == expected


@pytest.mark.parametrize(("capability", "cache"), [(75, "auto"), (86, "fp8"), (90, "fp8_e5m2")])
def test_a_gpu_without_a_back_end_keeps_stocks_cache(capability, cache, folder):
    assert "this GPU has no back end" in choose(folder, capability, None, cache)


NGRAM, EAGLE = SimpleNamespace(method="ngram"), SimpleNamespace(method="eagle")
CACHE_SCALES = {"kv_cache_quant_algo": "FP8"}


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("model_config.hf_config.kv_lora_rank", 192, "MiniCPM3-4B's sizes"),
        ("model_config.hf_config.rope_parameters", {"partial_rotary_factor": 0.5}, "sizes"),
        ("model_config.hf_config.quantization_config", CACHE_SCALES, "cache scales"),
        ("model_config.hf_config.quantization_config", {"quantization": CACHE_SCALES}, "scales"),
        ("kv_transfer_config", object(), "a KV connector"),
        ("speculative_config", EAGLE, "a cache of its own"),
        ("speculative_config", NGRAM, "--no-async-scheduling"),
        ("parallel_config.decode_context_parallel_size", 2, "context-parallel"),
        ("compilation_config.pass_config.fuse_attn_quant", True, "fuse_attn_quant"),
        ("load_config.load_format", "sharded_state", "vLLM's parameter names"),
    ],
)
def test_what_keeps_stocks_cache(setting, value, reason, folder):
    config, (*owners, name) = engine_config(folder), setting.split(".")
    config.scheduler_config.async_scheduling = True
    assert choose_attention(config, Card(89)) is Latent.TRITON_MLA
    setattr(functools.reduce(getattr, owners, config), name, value)
    assert reason in choose_attention(config, Card(89))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("largest_input", [0.05, 0.7, 448 / 17, 448 / 19, 300])
def test_a_weight_is_recovered_through_rounded_and_clipped_inputs(largest_input, kind):
    weight = torch.randn(80, 256)

    def apply(layer, x, bias):
        x = (x.float() / largest_input).clamp(-1, 1)
        x = (448 * x).to(q.E4M3).float() / 448 if kind == "fp8" else (127 * x).round() / 127
        return (x * largest_input @ weight.T).bfloat16()

    method = SimpleNamespace(apply=apply)
    linear = SimpleNamespace(input_size_per_partition=256, input_scale=1, quant_method=method)
    recovered = recover_weight(linear, weight.bfloat16()).float()
    assert (recovered - weight).norm() < 0.007 * weight.norm()


@pytest.mark.parametrize(
    "case",
    [(89, "FLASH_ATTN_MLA", "auto"), (90, "FLASH_ATTN_MLA", "fp8"), (86, "TRITON_MLA", "fp8")],
)
def test_a_back_end_that_cannot_run_is_refused(case, folder):
    with pytest.raises(ValueError, match=f"is {case[1]}, which cannot run on this GPU"):
        choose(folder, *case)


def test_a_cache_or_a_parallel_size_that_cannot_work(folder):
    config = engine_config(folder)
    config.parallel_config.tensor_parallel_size = 40 * 3
    with pytest.raises(ValueError, match="--tensor-parallel-size is 120"):
        refuse_unsupported(config)
    config.cache_config.cache_dtype = "fp8_ds_mla"
    with pytest.raises(ValueError, match="--kv-cache-dtype is fp8_ds_mla"):
        refuse_unsupported(config)


def test_gptq_with_reordered_inputs_is_refused(folder):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": True}
    q.update_config(folder, quantization_config=gptq)
    with pytest.raises(ValueError, match="desc_act"):
        load_model(folder)


def test_a_stored_copy_of_the_tied_head_is_taken(folder):
    tensors = oracle.read_tensors(folder)
    table = tensors["model.embed_tokens.weight"]
    q.replace_tensors(folder, tensors | {"lm_head.weight": table.clone()})
    assert torch.equal(load_model(folder).lm_head.weight.cpu(), table)


def test_a_missing_half_of_the_fused_projection_is_named(folder):
    tensors, name = oracle.read_tensors(folder), "model.layers.0.self_attn.q_a_proj.weight"
    del tensors[name]
    q.replace_tensors(folder, tensors)
    with pytest.raises(ValueError, match=f"lacks {name}"):
        load_model(folder)


def test_a_chunk_that_starts_inside_a_request():
    cache = torch.arange(24).view(6, 4, 1)
    chunk = SimpleNamespace(
        request_slice=slice(1, 3),
        num_context_tokens=7,
        token_to_seq=torch.tensor([0, 0, 1, 1, 1, 1, 1, 9]),
        starts=torch.tensor([4, 0]),
        cu_seq_lens=torch.tensor([0, 2, 7]),
    )
    rows = gather_context(cache, torch.tensor([[0, 0], [1, 5], [3, 2]]), chunk)
    assert rows.flatten().tolist() == [20, 21, 12, 13, 14, 15, 8]
