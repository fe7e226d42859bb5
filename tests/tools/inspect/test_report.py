"""`inspect` against the engine: the same figures, and the same refusals in the same words."""

import json
import re

import pytest
import torch
from transformers import PreTrainedTokenizerFast
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from benchmarks import configs
from tests.cli.test_inspect import LFS_POINTER
from tests.support import (
    families,
    family_goldens,
    goldens,
    nunchaku,
    omni,
    oracle,
    probes,
    published,
)
from tests.support import quantize as q
from tests.support.configs import engine_config, load_model
from tests.support.engine import run_engine
from tests.support.sensenova_checkpoint import byte_tokenizer, write_processor
from vllm_loop_plugin.quantization.svdquant.format import Scheme
from vllm_loop_plugin.speech.config import talker_config
from vllm_loop_plugin.tools.inspect.report import inspect_model

PLAN = {"start": 1, "end": 4, "eval_count": 2}
NVFP4 = q.compressed_config(q.compressed_group("nvfp4"))
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
LAYER = f"{published.LAYERS}.2"


def inspect(folder, overrides=None, gpu_memory=None, length=None):
    return inspect_model(str(folder), overrides or {}, gpu_memory, length)


@pytest.mark.parametrize(
    "layout",
    [pytest.param(n, marks=() if n == "mixed" else pytest.mark.full) for n in published.WRITERS],
)
def test_each_published_layout_is_clean(layout, tmp_path):
    published.WRITERS[layout](tmp_path)
    report = inspect(tmp_path)
    assert (report.problems, report.command) == ([], f"vllm serve {tmp_path}")
    assert list(report.draft_heads) == ["mtp"]
    formats = {"nvfp4": {"NVFP4"}, "mixed": {"NVFP4", "FP8"}, "fp8": {"FP8"}, "awq": {"AWQ"}}
    assert set(report.formats) - {"BF16", "FP32"} == formats[layout.partition("_")[0]]


@pytest.mark.parametrize(
    ("scheme", "stored", "name"),
    [
        (Scheme.INT4, {}, "SVDQuant int4"),
        (Scheme.NVFP4, {"precision": "nvfp4"}, "SVDQuant nvfp4"),
        (Scheme.AWQ, {"awq_layers": ["re:.*"]}, "Nunchaku AWQ"),
    ],
)
def test_nunchakus_formats(scheme, stored, name, tmp_path):
    families.write_model("llama", tmp_path, num_hidden_layers=1)
    nunchaku.quantize_folder(tmp_path, {"_proj": nunchaku.quantizer(scheme, 32)}, stored)
    report = inspect(tmp_path)
    assert (report.problems, set(report.formats)) == ([], {name, "BF16"})
    tensor = "model.layers.0.mlp.up_proj.wscales"
    for change in (adding(tensor, torch.ones(3, 3)), without(tensor)):
        q.replace_tensors(tmp_path, change(oracle.read_tensors(tmp_path)))
        (problem,) = inspect(tmp_path).problems
        assert tensor in problem


@pytest.mark.parametrize("format", ["awq", "svdquant-int4", "svdquant-nvfp4"])
def test_stored_checkpoints_with_padded_biases_are_clean(format):
    (problem,) = inspect(nunchaku.FOLDER / "version-1" / format).problems
    assert "has no tokenizer.json" in problem  # they are stored without one


def test_a_bias_that_is_fused_on_disk(tmp_path):
    families.write_model("llama", tmp_path, num_hidden_layers=1, attention_bias=True)
    q.update_config(tmp_path, loop_settings={"slices": [[0, 1], [0, 1]]})
    tensors, attention = oracle.read_tensors(tmp_path), "model.layers.0.self_attn"
    for kind in ("weight", "bias"):
        parts = [tensors.pop(f"{attention}.{part}_proj.{kind}") for part in "qkv"]
        tensors[f"{attention}.qkv_proj.{kind}"] = torch.cat(parts)
    q.replace_tensors(tmp_path, tensors)
    assert inspect(tmp_path).problems == []
    q.replace_tensors(tmp_path, without(f"{attention}.qkv_proj.bias")(tensors))
    assert f"lacks {attention}.q_proj.bias," in inspect(tmp_path).problems[0]


@pytest.mark.parametrize("family", ["sensenova", "llama", "qwen3_moe", "gemma3", "minicpm3"])
def test_visits_and_states_are_those_of_the_loaded_model(family, tmp_path):
    overrides = {"loop_settings": {"slices": [[0, 3], [1, 3]]}}
    if family == "sensenova":
        overrides, _ = {}, goldens.write_case("release", tmp_path)
    else:
        families.write_model(family, tmp_path)
    report, model = inspect(tmp_path, overrides), load_model(tmp_path, hf_overrides=overrides)
    caches = [module for module in model.modules() if isinstance(module, AttentionLayerBase)]
    assert report.visits == len(caches)
    assert report.state_bytes_per_sequence == sum(
        torch.empty(shape, dtype=dtype, device="meta").nbytes
        for cache in caches
        if hasattr(cache, "get_state_shape")
        for shape, dtype in zip(cache.get_state_shape(), cache.get_state_dtype(), strict=True)
    )


@pytest.mark.engine
@pytest.mark.parametrize(
    "family",
    [
        "sensenova",
        *(pytest.param(f, marks=pytest.mark.full) for f in ("llama", "qwen3_moe", "minicpm3")),
    ],
)
def test_figures_are_what_an_engine_allocates(family, tmp_path):
    if family == "sensenova":
        published.nvfp4_w4a16(tmp_path)
    else:
        families.write_model(family, tmp_path)
        q.update_config(tmp_path, loop_settings=PLAN)
    report, run = inspect(tmp_path), run_engine(tmp_path, [], probe=probes.cache_bytes_per_token)
    assert report.weight_bytes == pytest.approx(run.weight_bytes, rel=0.03)
    assert (report.visits, report.cache_bytes_per_token) == (run.num_caches, run.probed)


def without_weights(config, folder):
    """The pickle is empty, as if it were on the Hub, where it has no list of tensors."""
    PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    if "vision_config" in config:
        write_processor(config["vision_config"], folder)
    torch.save({}, folder / "pytorch_model.bin")
    return folder


def test_the_full_size_model_on_a_24_gb_card(tmp_path):
    report = inspect(without_weights(configs.SENSENOVA, tmp_path), gpu_memory=24)
    assert (report.stored_layers, report.visits) == (32, 56)
    assert (report.cache_bytes_per_token, report.bytes_per_request >> 30) == (56 << 10, 28)
    assert report.weight_bytes / 2**30 == pytest.approx(17.54, abs=0.02)
    assert (report.requests_that_fit, len(report.problems)) == (0, 1)
    assert report.command.endswith("--max-model-len 16384 --max-num-seqs 16")
    assert inspect(tmp_path, gpu_memory=80, length=8192).requests_that_fit == 101


@pytest.mark.parametrize(
    ("config", "gpu_memory", "sequences"),
    [
        (configs.SENSENOVA, 16, ""),  # not even the weights fit
        (configs.SENSENOVA, 32, "64"),
        (configs.SENSENOVA, 48, ""),
        (configs.SENSENOVA, 80, "512"),
        (configs.SENSENOVA, 140, ""),
        (configs.qwen3_5(32), 24, "32"),
        (configs.LOOPED_LLAMA, 24, ""),
    ],
)
def test_the_command_runs_no_more_sequences_than_have_room_for_a_state(
    config, gpu_memory, sequences, tmp_path
):
    report = inspect(without_weights(config, tmp_path), gpu_memory=gpu_memory, length=1024)
    assert report.command.partition("--max-num-seqs ")[2] == sequences


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"model_max_length": 5000}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
        ("gemma3", {}),
        ("minicpm3", {}),
    ],
)
def test_the_longest_request_is_vllms(family, changes, tmp_path, monkeypatch):
    families.write_model(family, tmp_path)
    q.update_config(tmp_path, **changes)
    longest = engine_config(tmp_path, max_model_len=None).model_config.max_model_len
    assert inspect(tmp_path).max_model_len == longest
    assert inspect(tmp_path, length=longest).problems == []
    report = inspect(tmp_path, length=longest + 1)
    assert f"max_model_len ({longest + 1}) is greater" in report.problems[0]
    assert report.command.endswith(f"--max-model-len {longest}")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert inspect(tmp_path, length=longest + 1).problems == []


def test_a_talker_leaves_the_thinkers_layers_on_disk(tmp_path):
    report, model = inspect(omni.write_checkpoint(tmp_path)), omni.oracle()
    parts = (model.talker, model.code2wav, model.thinker.get_input_embeddings())
    assert report.weight_bytes == 2 * sum(p.numel() for part in parts for p in part.parameters())
    assert (report.problems, report.visits) == ([], len(model.talker.model.layers))
    assert report.command.endswith("--config-format qwen3_omni_talker")


def test_a_talker_needs_no_shard_of_the_thinker_alone(tmp_path):
    whole = inspect(omni.write_checkpoint(tmp_path))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    ours = {file for name, file in index.items() if not re.match(r"thinker\.(?!model.embed)", name)}
    assert ours < set(index.values())
    for file in set(index.values()) - ours:
        (tmp_path / file).unlink()
    assert inspect(tmp_path) == whole
    (tmp_path / min(ours)).unlink()
    assert f"{min(ours)} is missing" in inspect(tmp_path).problems[0]


def test_a_talkers_tensors_are_accounted_for(tmp_path):
    tensors = oracle.read_tensors(omni.write_checkpoint(tmp_path))

    def problems(changed):
        q.replace_tensors(tmp_path, changed)
        return " ".join(inspect(tmp_path).problems)

    assert problems({name.removeprefix("talker."): t for name, t in tensors.items()}) == ""
    for part in ("talker.", "thinker.model.embed", "talker.model.layers.1.mlp.exp"):
        assert f"lacks {part}" in problems({n: t for n, t in tensors.items() if part not in n})
    assert "code2wav tensors" in problems({n: t for n, t in tensors.items() if "code2wav" not in n})
    assert "has shape" in problems(tensors | {"talker.codec_head.weight": torch.zeros(3, 128)})
    assert "unexpected" in problems(tensors | {"talker.other.weight": torch.zeros(3)})


@pytest.mark.parametrize("part", ["talker_config", "code2wav_config", "speaker_id"])
def test_a_config_that_cannot_speak_gets_the_engines_refusal(part, tmp_path):
    stored = json.loads(omni.small_config().to_json_string())
    del (stored if part in stored else stored["talker_config"])[part]
    report = inspect(without_weights(stored, tmp_path))
    with pytest.raises(ValueError, match=part) as raised:
        talker_config(stored, str(tmp_path))
    assert (report.problems, report.visits, report.command) == ([str(raised.value)], None, None)


def test_a_talkers_overrides_go_to_its_backbone(tmp_path):
    report = inspect(omni.write_checkpoint(tmp_path), {"max_position_embeddings": 100})
    assert (report.problems, report.max_model_len) == ([], 100)


@pytest.mark.parametrize(
    ("family", "config", "is_ours"),
    [
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, True),
        ("qwen3_moe", {"quantization_config": {"quant_method": "mxfp4"}}, False),
        ("llama", {"compression_config": NVFP4}, True),
        ("llama", {"quantization_config": FP8}, False),
    ],
)
def test_the_command_names_loop_fp4_where_the_engine_takes_it(family, config, is_ours, tmp_path):
    families.write_model(family, tmp_path)
    q.update_config(tmp_path, **config)
    assert ("--quantization loop_fp4" in inspect(tmp_path).command) == is_ours


def test_a_family_with_no_class_in_transformers(tmp_path):
    report = inspect(family_goldens.write_case("ouro", tmp_path), {"total_ut_steps": 3})
    assert (report.kind, report.problems, report.visits) == ("Ouro", [], 3 * report.stored_layers)
    assert report.command.endswith("""--hf-overrides '{"total_ut_steps": 3}'""")


@pytest.mark.parametrize(
    ("family", "file", "damage", "cause"),
    [
        ("minicpm3", "pytorch_model.bin", lambda old: LFS_POINTER, "is a Git LFS pointer"),
        ("minicpm3", "pytorch_model.bin", lambda old: old[:-100], "is cut short"),
        ("minicpm3", "model.safetensors", lambda old: old[:-100], "is missing, cut short"),
        ("llama", "pytorch_model.bin", lambda old: b"", "is cut short"),
        ("llama", "tokenizer.json", lambda old: LFS_POINTER, "is a Git LFS pointer"),
    ],
)
def test_inspect_names_a_file_that_did_not_arrive(family, file, damage, cause, tmp_path):
    model = families.write_model(family, tmp_path)
    if file.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / file)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    overrides = {"loop_settings": PLAN} if family == "llama" else {}
    (problem,) = inspect(tmp_path, overrides).problems
    assert f"{file} {cause}" in problem
    load_model(tmp_path, hf_overrides=overrides, load_format="dummy", skip_tokenizer_init=True)


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def adding(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize(
    ("layout", "change", "overrides"),
    [
        (None, without(f"{LAYER}.mhc_attn.weight"), {}),
        (None, without("model.visual.blocks.0.attn.qkv.bias"), {}),
        (None, adding(f"{LAYER}.mhc_ffn.bias", torch.zeros(3)), {}),
        (None, adding(f"{LAYER}.mlp.up_proj.weight", torch.zeros(8, 256)), {}),
        (None, adding(f"{LAYER}.mlp.up_proj.bias", torch.zeros(512)), {}),
        (None, dict, {"mhc": None}),
        (None, dict, {"loop_settings": {"eval_count": 10**9}}),
        (None, dict, {"loop_setings": {"eval_count": 3}}),
        (None, dict, {"mhc": {"streams": 3}}),
        ("nvfp4_w4a16", without(f"{LAYER}.mlp.down_proj.weight_scale"), {}),
        ("nvfp4_w4a16", without(f"{LAYER}.mlp.down_proj.weight_scale_2"), {}),
        ("nvfp4_w4a16", dict, {"quantization_config": q.modelopt_config("NVFP4_AWQ")}),
    ],
)
def test_a_problem_is_the_engines_own_refusal(layout, change, overrides, tmp_path):
    published.WRITERS[layout](tmp_path) if layout else goldens.write_case("release", tmp_path)
    q.replace_tensors(tmp_path, change(oracle.read_tensors(tmp_path)))
    problems = inspect(tmp_path, overrides).problems
    with pytest.raises(ValueError, match=r"\w") as raised:
        load_model(tmp_path, hf_overrides=overrides)
    assert any(problem in str(raised.value) for problem in problems), (problems, raised.value)
