"""The line that each start logs on a Hopper GPU, and the warning for a path that is off."""

import json
import re
from unittest import mock

import pytest
import torch
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.v1.worker.gpu.model_states import init_model_state

from tests.contracts import hopper
from tests.contracts.models import build, loaded
from tests.support import ROOT, family_goldens, paths
from tests.support.paths import DECODE_KERNELS, LINEAR_16_BIT, SENSENOVA
from tests.support.published import INT4_HEAD
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.self_check import Measurement, Verdict
from vllm_loop_plugin.kernels.w4.experts import humming as expert_kernels
from vllm_loop_plugin.quantization.few_tokens import few_tokens_of

TALKER = {
    "fused backbone",
    "fused sampling",
    "fused code predictor",
    "one CUDA graph per frame",
    "fused Code2Wav",
}
LATENT = "latent cache (FlashAttention 3)"
NO_DECODE_GRAPHS = {"decode_cudagraph_capture_request_sizes": []}
MTP = {"method": "mtp", "num_speculative_tokens": 2}
ADAPTIVE = MTP | {"enable_adaptive_verification": True}
DELTANET, ATTENTION = "fused DeltaNet decode", "fused attention decode"
IN_PIECES = {"steady decode": "whole CUDA graphs", DELTANET: "piecewise", ATTENTION: "piecewise"}
_FACTORS = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32, "rope_theta": 1e4}
_LONG = {"rope_type": "longrope", "original_max_position_embeddings": 128, "factor": 2.0}
LONG_ROPE = {"hf_overrides": {"rope_parameters": _LONG | _FACTORS}}
NO_GATE = {"fused SiLU": "not on one of the plugin's kernels"}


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
        ("sensenova", SENSENOVA | {LINEAR_16_BIT}),
        ("sensenova-nvfp4", SENSENOVA | {"NVFP4 linear kernels"}),
        ("sensenova-awq", SENSENOVA | {"AWQ kernels", "INT4 embedding"}),
        ("looped-qwen3", set()),
        ("ouro", paths.FUSED_LLAMA),
        ("nanbeige", paths.FUSED_LLAMA),
        *((name, paths.RAVEN) for name in family_goldens.RAVENS),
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
        ("sensenova", {"compilation_config": NO_DECODE_GRAPHS}, IN_PIECES),
        ("sensenova", {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, IN_PIECES),
        ("sensenova", {"speculative_config": ADAPTIVE}, {"steady decode": "adaptive verification"}),
        ("sensenova", {"enable_lora": True}, {LINEAR_16_BIT: "LoRA", "fused SiLU": "LoRA"}),
        ("sensenova", {"kv_cache_dtype": "fp8"}, {ATTENTION: "KV cache is not in the model's"}),
        ("sensenova", {"attention_backend": "TRITON_ATTN"}, {ATTENTION: "not FlashAttention"}),
        ("sensenova", {"mamba_ssm_cache_dtype": "float16"}, {DELTANET: "dtype"}),
        (
            "sensenova",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 8}},
            {DELTANET: "at most 7 draft tokens", ATTENTION: "too many draft tokens"},
        ),
        (
            "sensenova-awq",
            {"linear_backend": "marlin"},
            {"AWQ kernels": "asks for marlin", **NO_GATE},
        ),
        ("nvfp4-qwen3", {"linear_backend": "humming"}, {"NVFP4 linear kernels": "run on Humming"}),
        ("ouro", {"enable_lora": True}, {"fused decode steps": "LoRA"}),
        ("ouro", {"kv_cache_dtype": "fp8"}, {ATTENTION: "KV cache is not in the model's"}),
        ("ouro", {"compilation_config": {"cudagraph_mode": "FULL"}}, {ATTENTION: "prefills"}),
        ("nanbeige", {"compilation_config": NO_DECODE_GRAPHS}, {"fused decode steps": "piecewise"}),
        ("ouro", {"compilation_config": {"compile_sizes": [2]}}, {"fused decode steps": "sizes"}),
        ("nanbeige", LONG_ROPE, {"fused RoPE": "usual RoPE", ATTENTION: "usual RoPE"}),
        ("huginn", {"enable_lora": True}, {LINEAR_16_BIT: "LoRA", "fused SiLU": "LoRA"}),
        ("minicpm3", {"enable_lora": True}, {"latent cache": "adapter", "fused layers": "latent"}),
        ("talker", {"compilation_config": {"mode": 3}}, {"fused backbone": "torch.compile"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flag_that_turns_a_path_off_is_named(name, flags, reasons, start):
    assert_off(start(name, **flags), reasons)


OWN_CUDA = [
    ("sensenova", ["one-pass routing of long prompts", LINEAR_16_BIT, *DECODE_KERNELS]),
    ("minicpm3", ["fused layers"]),
    ("talker", ["fused backbone", "fused code predictor"]),
]


@pytest.mark.parametrize(("name", "off"), OWN_CUDA, ids=dict(OWN_CUDA))
def test_without_nvrtc_a_model_falls_back(name, off, start, without_nvrtc):
    assert_off(start(name), dict.fromkeys(off, "NVRTC does not work here .no cuda"))


HEAD = "draft_lm_head_quantization"


@pytest.mark.parametrize(
    ("name", "given", "flags", "chosen", "why_not"),
    [
        ("sensenova", {}, {}, "nvfp4", None),
        ("sensenova", {HEAD: "fp8"}, {}, "fp8", None),
        ("sensenova", {HEAD: None}, {}, None, None),
        ("sensenova", {}, INT4_HEAD, None, None),
        ("sensenova-mixed", {}, {}, None, None),
        ("sensenova-awq", {}, {}, None, None),  # its head has 4 bits already
        ("sensenova", {}, {"enable_lora": True}, None, "LoRA"),
        ("sensenova", {}, {"hf_overrides": {"head_dtype": "float32"}}, None, "not 16-bit"),
    ],
)
def test_mtp_gets_a_4_bit_head_unless_it_cannot_or_the_user_chose(
    name, given, flags, chosen, why_not, config_of, warnings
):
    config = config_of(name, speculative_config=MTP | given, **flags)
    build(config)
    assert getattr(config.speculative_config, HEAD) == chosen
    reasons = re.findall("off: 4-bit draft head, because (.*)", warnings.text)
    assert [why_not in reason for reason in reasons] == [True] * bool(why_not)


def test_the_manual_shows_the_flag_for_a_4_bit_head_that_is_tested():
    flag = f"--quantization-config '{json.dumps(INT4_HEAD['quantization_config'])}'"
    assert flag in (ROOT / "docs/sensenova-loop.md").read_text()


def test_the_awq_head_is_on_the_plugins_kernel(config_of):
    with loaded(config_of("sensenova-awq", max_num_seqs=4)) as model:
        assert few_tokens_of(model.language_model.lm_head) == 32


def test_the_mtp_layer_gets_the_decode_kernels(config_of):
    config = config_of("sensenova", speculative_config=MTP, max_num_seqs=4)
    with loaded(config):
        draft_config = config.speculative_config.draft_model_config
        draft = get_model(vllm_config=config, model_config=draft_config).model
    (layer,) = draft.layers
    assert [type(m).__name__ for m in (layer.self_attn, layer.mlp)] == [
        "FusedAttention",
        "FusedMLP",
    ]
    assert few_tokens_of(draft.fc) == few_tokens_of(layer.mlp.down_proj) == 16


def test_a_fused_layer_that_vllm_has_changed_is_left_alone(config_of, warnings, monkeypatch):
    from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

    monkeypatch.setattr(Qwen3NextAttention, "forward", lambda self, positions, x, mask: None)
    with loaded(config_of("sensenova", max_num_seqs=4)) as model:
        assert type(model.language_model.model.layers[3].self_attn) is Qwen3NextAttention
    assert_off(paths.logged(warnings.text), {ATTENTION: "whose arguments vLLM has changed"})


def test_another_gpu_is_named(start):
    with hopper.as_capability(7, 5):
        logged = start("nvfp4-qwen3", dtype="float16")
    assert_off(logged, {"NVFP4 linear kernels": "Ampere or later GPU.*run on Humming"})


def test_stock_minicpm3_is_never_chosen_in_silence(config_of, warnings, monkeypatch):
    config_of("minicpm3", model_impl="transformers")
    assert "latent cache, because --model-impl" in warnings.text
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    assert config_of("minicpm3").model_config.architecture == "MiniCPM3ForCausalLM"
    assert "latent cache, because VLLM_MLA_DISABLE is set" in warnings.text


def test_direct_reloading_when_asked_for(start, config_of, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    assert_off(start("sensenova-awq"), {"AWQ kernels": "VLLM_RELOAD_MODE=direct", **NO_GATE})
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


@pytest.mark.parametrize(
    ("fault", "reasons"),
    [(None, {}), ("it is wrong", {"NVFP4 linear kernels": "it is wrong.*run on Humming"})],
)
def test_on_another_gpu_the_self_check_decides(fault, reasons, start):
    verdict = Verdict([Measurement(32, 0.001, 1.0, 2.0)], fault)
    with hopper.as_capability(8, 6), mock.patch.object(self_check, "verdict") as check:
        check.return_value = verdict
        logged = start("nvfp4-qwen3")
    assert check.called
    assert_off(logged, reasons)


def test_on_another_gpu_the_self_check_launches_what_will_serve(start):
    with (
        hopper.as_capability(10, 0),
        mock.patch.object(self_check, "verdict", return_value=Verdict([], "unknown")) as check,
    ):
        start("sensenova-nvfp4")
    cases = [call.args[2] for call in check.call_args_list if call.args[0] == "fp4_linear"]
    assert any(each.keywords["one_block_per_sm"] for each in cases)


def test_experts_are_packed_alike_at_a_reload_where_they_have_no_fp8(config_of, warnings):
    asks_for_fp8 = {"additional_config": {"vllm_loop_plugin": {"activations": "fp8"}}}
    verdict = Verdict([Measurement(4, 0.001, 1.0, 2.0)])
    with (
        hopper.as_capability(8, 9),
        mock.patch.object(self_check, "verdict", return_value=verdict),
        loaded(config_of("mxfp4-experts", **asks_for_fp8)) as model,
        mock.patch.object(expert_kernels, "pack") as pack,
    ):
        layer = next(m for m in model.modules() if hasattr(m, "w13_weight_scale"))
        for uses_fp8 in (True, False):  # as at the first load, and at a later one
            layer.quant_method.uses_fp8 = uses_fp8
            layer.quant_method._pack(mock.Mock(**{"down.codes": torch.zeros(1)}), layer)
    assert [call.kwargs for call in pack.call_args_list] == [{"for_fp8": False}] * 2
    assert "only on Hopper" in paths.logged(warnings.text).off["FP8 products"]
