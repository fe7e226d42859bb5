"""The looped export: who opens it, who refuses it, and its stored format."""

import json
import re
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from vllm.model_executor.models.mistral import MistralForCausalLM

from tests.support import HAS_GPU, ROOT, families, family_goldens, goldens, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.configs import engine_config
from tests.support.engine import CHUNKS_OF_64, run_engine
from tests.support.requests import (
    BF16_LIMIT,
    FP32_LIMIT,
    LogProbs,
    Request,
    assert_match,
    unequal_prompts,
)
from tests.tools.export.support import (
    PLAN,
    assert_refused_without_the_plugin,
    export,
    write_with_remote_code,
)
from vllm_loop_plugin import register
from vllm_loop_plugin.loop.export_format import export_config, without_loop
from vllm_loop_plugin.loop.family import plan_of
from vllm_loop_plugin.tools.inspect.report import inspect_model

VERSION_1 = ROOT / "tests/data/export/version-1"
REQUEST = Request([72, 101, 108, 108, 111, 44], steps=3)


@pytest.fixture
def model(tmp_path):
    families.write_model("llama", tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def served_plan(folder, **args):
    return plan_of(engine_config(folder, **args).model_config.hf_config).short_form


@pytest.mark.engine
@pytest.mark.smoke
def test_the_stored_sample_is_served_with_no_flag():
    expected = LogProbs(**load_file(VERSION_1.with_suffix(".safetensors")))
    exact, limit = ({}, BF16_LIMIT) if HAS_GPU else ({"dtype": "float32"}, FP32_LIMIT)
    assert_match(run_engine(VERSION_1, [REQUEST], **exact).answers, [expected], limit)


def test_export_still_writes_version_1(out):
    export(VERSION_1, out, plan=None)
    assert q.read_config(out) == q.read_config(VERSION_1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"version": 2}, r"version is 2\. .* Upgrade vllm-loop-plugin"),
        ({"version": 1}, "It is damaged"),
        (None, "loop_export in config.json is None"),
    ],
)
def test_a_newer_or_damaged_export_is_refused(record, message, out):
    q.update_config(shutil.copytree(VERSION_1, out), loop_export=record)
    with pytest.raises(ValueError, match=message):
        engine_config(out)
    with pytest.raises(ValueError, match=message):
        export(out, out.with_name("again"))


def test_nothing_opens_it_without_the_plugin(tmp_path):
    assert_refused_without_the_plugin(tmp_path)


def test_transformers_refuses_it_beside_the_plugin_too():
    register()
    with pytest.raises(ValueError, match="Serve it in vLLM with vllm-loop-plugin"):
        hf.AutoModelForCausalLM.from_pretrained(VERSION_1)


def test_overrides_change_the_plan_but_do_not_drop_it(model, out):
    export(model, out, {"start": 1, "end": 3, "eval_count": 2, "scale": 0.5})
    assert served_plan(out) == "0:1,1:3,1:3@0.5,3:6"
    more = {"loop_settings": {"eval_count": 3}}
    assert served_plan(out, hf_overrides=more) == "0:1,1:3,1:3@0.5,1:3@0.5,3:6"
    assert served_plan(out, hf_overrides={"loop_settings": {"slices": [[0, 6]]}}) == "0:6"
    with pytest.raises(ValueError, match="needs loop_settings"):
        engine_config(out, hf_overrides={"loop_settings": None})


def test_inspect_gives_a_command_with_no_flag():
    report = inspect_model(str(VERSION_1), {})
    assert (report.problems, report.warnings) == ([], [])
    assert (report.visits, report.command) == (5, f"vllm serve {VERSION_1}")


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "minicpm3", "nemotron_h"])
def test_vllm_sees_the_config_of_the_served_plan(family, tmp_path, out):
    families.write_model(family, source := tmp_path / "model")
    export(source, out)
    got, served = (
        engine_config(folder, **args).model_config
        for folder, args in {out: {}, source: {"hf_overrides": {"loop_settings": PLAN}}}.items()
    )
    assert (type(got.hf_config), got.architectures) == (
        type(served.hf_config),
        served.architectures,
    )
    assert got.model_arch_config == served.model_arch_config
    assert without_loop(q.read_config(out)) == q.read_config(source)
    assert export_config(q.read_config(out), PLAN) == q.read_config(out)


def test_remote_code_is_run_only_if_trusted(tmp_path, out, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    write_with_remote_code(source := tmp_path / "model")
    with pytest.raises(ValueError, match="--trust-remote-code"):
        export(source, out)
    assert export(source, out, trust_remote_code=True).serving_flags == ["--trust-remote-code"]
    assert (out / "own.py").is_file()
    with pytest.raises(ValueError, match="transformers has no own"):
        export(source, tmp_path / "expanded", expand=True, trust_remote_code=True)


def test_mistrals_own_files_are_left_behind(tmp_path, out):
    """vLLM would prefer them, with or without the plugin."""
    families.write_model("mistral", source := tmp_path / "model")
    own = {theirs: ours for ours, theirs in MistralForCausalLM.mistral_mapping.items()}
    spelt, tensors = re.compile("|".join(map(re.escape, own))), oracle.read_tensors(source)
    consolidated = {spelt.sub(lambda word: own[word[0]], name): t for name, t in tensors.items()}
    save_file(consolidated, source / "consolidated.safetensors")
    sizes = {"dim": 256, "n_layers": 6, "head_dim": 64, "hidden_dim": 512, "vocab_size": 320}
    sizes |= {"n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6, "max_position_embeddings": 2048}
    (source / "params.json").write_text(json.dumps(sizes))
    export(source, out)
    assert not {"params.json", "consolidated.safetensors"} & {file.name for file in out.iterdir()}
    assert served_plan(out) == "0:2@0.5,2:4,1:4@0.25,5:6"


def test_a_model_without_its_tower_keeps_its_flag(tmp_path, out):
    families.write_model("qwen3_5", source := tmp_path / "model")
    tensors = oracle.read_tensors(source)
    q.replace_tensors(source, {name: t for name, t in tensors.items() if ".visual." not in name})
    assert export(source, out).serving_flags == ["--language-model-only"]


def test_what_a_start_would_refuse_is_not_written(tmp_path, out):
    families.write_model("opt", post_norm := tmp_path / "opt", do_layer_norm_before=False)
    goldens.write_case("release", sensenova := tmp_path / "sensenova")
    (ouro := tmp_path / "ouro").mkdir()
    family_goldens.write_case("ouro", ouro)
    own = "has a loop of its own. Share"
    for source, message in {post_norm: "cannot be scaled", sensenova: own, ouro: own}.items():
        with pytest.raises(ValueError, match=message):
            export(source, out)
        assert not out.exists()


def write_bin(folder):
    torch.save(oracle.read_tensors(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def write_modelopt(folder):
    q.quantize_folder(folder, {"_proj": q.nvfp4("modelopt")}, None)
    described = '{"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}'
    (folder / "hf_quant_config.json").write_text(
        f'{{"producer": {{"name": "modelopt"}}, "quantization": {described}}}'
    )


def write_fp8(folder):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    q.quantize_folder(folder, {"_proj": q.fp8()}, config)


@pytest.mark.parametrize("change", [write_bin, write_modelopt, write_fp8])
def test_the_weights_are_copied_as_they_are(change, model, out):
    change(model)
    export(model, out)
    for file in model.glob("*model.*"):
        assert (out / file.name).read_bytes() == file.read_bytes()
    got, source = (inspect_model(str(each), {"loop_settings": PLAN}) for each in (out, model))
    assert (got.problems, got.formats, got.weight_bytes) == (
        [],
        source.formats,
        source.weight_bytes,
    )


@pytest.mark.engine
@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_export_matches_transformers(family, tmp_path, out):
    model = families.write_model(family, source := tmp_path / "model")
    export(source, out)
    requests = [*unequal_prompts(90), *families.IMAGE_REQUESTS[family]]
    expected = oracle.answer(oracle.copy_out(model, PLAN), requests, source)
    assert_match(run_engine(out, requests).answers, expected)


@pytest.mark.engine
@pytest.mark.full
def test_a_4_bit_export_matches_transformers(tmp_path, out):
    model = families.write_model("llama", source := tmp_path / "model")
    original = oracle.read_tensors(source)
    tools.quantize(source, small := tmp_path / "small")
    export(small, out)
    twin = tools.with_tensors(model, tools.twin_tensors(original, small))
    requests = unequal_prompts(90)
    expected = oracle.answer(oracle.copy_out(twin, PLAN), requests)
    assert_match(run_engine(out, requests, **CHUNKS_OF_64).answers, expected)
