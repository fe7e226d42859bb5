"""Which model and which attention MiniCPM3 gets, and what stops its start."""

from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.support import families, oracle
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model
from vllm_loop_plugin.models.minicpm3.backends import gather_context
from vllm_loop_plugin.models.minicpm3.choice import Latent, choose_attention, refuse_unsupported
from vllm_loop_plugin.models.minicpm3.latent import recover_weight


@pytest.fixture
def folder(tmp_path):
    families.write_model("minicpm3", tmp_path, num_hidden_layers=1)
    return tmp_path


def test_stock_stays_where_it_is_asked_for_or_untested(folder, monkeypatch):
    def architecture():
        return engine_config(folder).model_config.architecture

    assert architecture() == "LatentMiniCPM3ForCausalLM"
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_MLA_DISABLE", "1")
        assert architecture() == "MiniCPM3ForCausalLM"
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    assert architecture() == "MiniCPM3ForCausalLM"


def choose(folder, capability, backend, cache):
    config = engine_config(folder)
    config.attention_config.backend = backend and AttentionBackendEnum[backend]
    config.cache_config.cache_dtype = cache
    return choose_attention(config, capability)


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


def test_other_sizes_keep_stocks_cache(folder):
    q.update_config(folder, kv_lora_rank=192)
    assert "do not have MiniCPM3-4B's sizes" in choose(folder, 90, None, "auto")


@pytest.mark.parametrize("input_scale", [1 / 17, 1 / 19, 0.0123, 0.5])
def test_a_weight_is_recovered_through_fp8_inputs(input_scale):
    weight = torch.randn(256, 80)

    def apply(layer, x, bias):
        return ((x.float() / input_scale).to(q.E4M3).float() * input_scale @ weight).to(x.dtype)

    linear = SimpleNamespace(
        input_size_per_partition=256, quant_method=SimpleNamespace(apply=apply)
    )
    torch.testing.assert_close(recover_weight(linear, weight.bfloat16()), weight, rtol=0.01, atol=0)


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
