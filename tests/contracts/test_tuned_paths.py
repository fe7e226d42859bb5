"""The line that each start logs on a Hopper GPU, and the warning for a path that is off."""

import re
from unittest import mock

import pytest
import torch
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.v1.worker.gpu.model_states import init_model_state

from tests.contracts import hopper
from tests.contracts.models import build, loaded
from tests.support import paths

SENSENOVA = {"fused routers", "one-pass routing of long prompts", "steady decode"}
TALKER = {
    "fused backbone",
    "fused sampling",
    "fused code predictor",
    "one CUDA graph per frame",
    "fused Code2Wav",
}
LATENT = "latent cache (FlashAttention 3)"
NO_DECODE_GRAPHS = {"decode_cudagraph_capture_request_sizes": []}
ADAPTIVE = {"method": "mtp", "num_speculative_tokens": 2, "enable_adaptive_verification": True}


@pytest.fixture
def start(config_of, warnings):
    def start(name, **flags):
        config = config_of(name, max_num_seqs=4, **flags)
        with loaded(config) as model:
            if name == "talker":
                with mock.patch("vllm.v1.worker.gpu.model_states.default.get_rope_state"):
                    init_model_state(config, model, None, torch.device("cpu"))
        return paths.logged(warnings.text)

    return start


@pytest.fixture
def without_nvrtc(monkeypatch):
    from vllm_loop_plugin.kernels.runtime import nvrtc, program, support

    monkeypatch.setattr(nvrtc, "version", mock.Mock(side_effect=ImportError("no cuda")))
    monkeypatch.setattr(program, "_loaded", {})
    monkeypatch.setattr(support, "find_cuda_fault", support.find_cuda_fault.__wrapped__)


@pytest.mark.parametrize(
    ("name", "on"),
    [
        ("sensenova", SENSENOVA),
        ("sensenova-nvfp4", SENSENOVA | {"NVFP4 linear kernels"}),
        ("sensenova-awq", SENSENOVA | {"AWQ kernels", "INT4 embedding"}),
        ("looped-qwen3", set()),
        ("looped-minicpm3", {LATENT, "fused layers"}),
        ("minicpm3", {LATENT, "fused layers"}),
        ("talker", TALKER),
        ("nvfp4-qwen3", {"NVFP4 linear kernels"}),
        ("nvfp4-llama", {"NVFP4 linear kernels"}),
        ("mxfp4-experts", {"MXFP4 expert kernels"}),
        ("gpt-oss", {"MXFP4 expert kernels"}),
        ("svdquant", {"SVDQuant int4 kernels (W4A16)"}),
        ("nunchaku-awq", {"AWQ kernels (W4A16)"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_path_is_on_by_default(name, on, start):
    assert start(name) == (on, {})


def test_a_model_that_is_not_ours_gets_no_line_and_keeps_its_reloading(config_of, warnings):
    build(config_of("svdquant"))  # an earlier engine in the same process
    warnings.text = ""
    with loaded(config_of("stock-qwen3")) as model:
        assert reloads_directly(model)
    assert warnings.text == ""


@pytest.mark.parametrize(("name", "path"), [("minicpm3", LATENT), ("sensenova", "steady decode")])
def test_a_newer_vllm_keeps_every_path(name, path, start, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    on, off = start(name)
    assert (path in on, off) == (True, {})


def assert_off(logged, reasons):
    assert logged.off.keys() == reasons.keys()
    assert not logged.on & reasons.keys()
    assert [path for path in reasons if not re.search(reasons[path], logged.off[path])] == []


@pytest.mark.parametrize(
    ("name", "flags", "reasons"),
    [
        ("sensenova", {"enforce_eager": True}, {"steady decode": "CUDA graphs"}),
        ("sensenova", {"compilation_config": NO_DECODE_GRAPHS}, {"steady decode": "CUDA graphs"}),
        ("sensenova", {"speculative_config": ADAPTIVE}, {"steady decode": "adaptive verification"}),
        ("sensenova-awq", {"linear_backend": "marlin"}, {"AWQ kernels": "asks for marlin"}),
        ("nvfp4-qwen3", {"linear_backend": "humming"}, {"NVFP4 linear kernels": "run on Humming"}),
        ("minicpm3", {"enable_lora": True}, {"latent cache": "adapter", "fused layers": "latent"}),
        ("talker", {"compilation_config": {"mode": 3}}, {"fused backbone": "torch.compile"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flag_that_turns_a_path_off_is_named(name, flags, reasons, start):
    assert_off(start(name, **flags), reasons)


OWN_CUDA = [
    ("sensenova", ["one-pass routing of long prompts"]),
    ("minicpm3", ["fused layers"]),
    ("talker", ["fused backbone", "fused code predictor"]),
]


@pytest.mark.parametrize(("name", "off"), OWN_CUDA, ids=dict(OWN_CUDA))
def test_without_nvrtc_a_model_falls_back(name, off, start, without_nvrtc):
    assert_off(start(name), dict.fromkeys(off, "NVRTC does not work here .no cuda"))


def test_another_gpu_is_named(start):
    with hopper.as_capability(8, 9):
        assert_off(start("nvfp4-qwen3"), {"NVFP4 linear kernels": "Hopper GPU.*run on Humming"})


def test_stock_minicpm3_is_never_chosen_in_silence(config_of, warnings, monkeypatch):
    config_of("minicpm3", model_impl="transformers")
    assert "latent cache, because --model-impl" in warnings.text
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    assert config_of("minicpm3").model_config.architecture == "MiniCPM3ForCausalLM"
    assert "latent cache, because VLLM_MLA_DISABLE is set" in warnings.text


def test_direct_reloading_when_asked_for(start, config_of, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    assert_off(start("sensenova-awq"), {"AWQ kernels": "VLLM_RELOAD_MODE=direct"})
    with pytest.raises(ValueError, match=r"VLLM_RELOAD_MODE=direct .* nunchaku repacks"):
        build(config_of("svdquant"))


def test_steady_decode_is_off_without_its_method_of_vllms(start, monkeypatch):
    builder = "vllm.v1.attention.backends.gdn_attn.GDNAttentionMetadataBuilder"
    monkeypatch.delattr(f"{builder}.update_block_table")
    assert_off(start("sensenova"), {"steady decode": "cannot refresh"})


def test_the_latent_cache_is_off_if_chunks_change_their_meaning(start, monkeypatch):
    from vllm_loop_plugin.minicpm3 import backends, model

    stock = backends.mla.build_mla_chunked_context_metadata

    def starts_in_blocks(**arguments):
        context = stock(**arguments)
        for chunk in context.chunks:
            chunk.starts = chunk.starts // arguments["block_size"]
        return context

    monkeypatch.setattr(backends.mla, stock.__name__, starts_in_blocks)
    monkeypatch.setattr(model, "find_backend_fault", backends.find_backend_fault.__wrapped__)
    assert_off(start("minicpm3"), {"latent cache": "splits a cached", "fused layers": "latent"})


def test_awq_is_named_if_vllm_builds_its_layers_in_another_way(config_of, warnings):
    from vllm_loop_plugin.quantization.svdquant.awq import take_over_awq_layers

    take_over_awq_layers(torch.nn.Sequential(), config_of("sensenova-awq"))
    assert "Tuned path off: AWQ kernels, because vLLM built no layer" in warnings.text


def test_awq_is_found_by_vllms_method_too(config_of, warnings, monkeypatch):
    """vLLM also finds its config under `text_config`, or in a file of its own."""
    from vllm_loop_plugin.quantization.svdquant.awq import take_over_awq_layers

    config = config_of("sensenova-awq")
    monkeypatch.setattr(config.model_config.hf_config, "quantization_config", None)
    take_over_awq_layers(torch.nn.Sequential(), config)
    assert "Tuned path off: AWQ kernels" in warnings.text
