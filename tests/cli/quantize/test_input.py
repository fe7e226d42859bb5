"""What `vllm-loop quantize` reads, and what it refuses before the long work."""

import codecs
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.cli.quantize.support import POINTER, UP, change_tensor, names_in
from tests.support import oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from vllm_loop_plugin.tools.folders import output


def test_help_imports_nothing_heavy():
    code = "import sys, vllm_loop_plugin.cli; print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "already quantized"),
        ({"model_type": "qwen3_moe"}, "Only these can be quantized: llama"),
        ({"model_type": ["llama"]}, "Only these can be quantized: llama"),
        ({"architectures": ["LlamaModel"]}, "Only LlamaForCausalLM can be quantized"),
        ({"architectures": None}, 'set it to ["LlamaForCausalLM"]'),
        ({"hidden_size": "wide"}, "no valid llama config"),
        ({"hidden_act": "nonesuch"}, "nonesuch"),
        ({"loop_settings": {"start": 0, "end": 9, "eval_count": 2}}, "loop_settings.end is 9"),
        ({"mhc": {}, "loop_settings": {}}, "has routers"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"num_hidden_layers": 1}, "is unexpected"),
        ({"intermediate_size": 128}, "has shape [64, 64], but the config needs [128, 64]"),
        ({"vocab_size": 200}, "Use the model's own tokenizer"),
    ],
)
def test_a_wrong_config(changes, message, model, refused):
    q.update_config(model, **changes)
    refused(message)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "is not JSON"),
        ("hf_quant_config.json", "{}", "already quantized"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", POINTER, "git lfs pull"),
        ("mtp.safetensors", "cut short", "mtp.safetensors is missing, cut short"),
        ("tokenizer.json", POINTER, "tokenizer.json is a Git LFS pointer"),
        ("chat_template.jinja", POINTER, "chat_template.jinja is a Git LFS pointer"),
        ("tokenizer_config.json", "\ufeff{}", "tokenizer_config.json starts with a byte-order"),
        ("generation_config.json", '{"eos', "generation_config.json is not JSON"),
    ],
)
def test_a_missing_or_broken_file(file, content, message, model, refused):
    if content is None:
        (model / file).unlink()
    else:
        (model / file).write_bytes(content.encode())
    refused(message)


def test_a_link_whose_file_is_gone(model, refused):
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.jinja").symlink_to("../blobs/gone")
    refused("chat_template.jinja is a link to a missing file")


def test_a_half_downloaded_shard(model, refused):
    weights = model / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    refused("model.safetensors is missing, cut short")


def test_links_accents_and_a_byte_order_mark_change_nothing(model, out, tmp_path):
    tools.quantize(model, out)
    links, other = tmp_path / "modèle à moi", tmp_path / "sortie à moi"
    links.mkdir()
    for file in model.iterdir():
        (links / file.name).symlink_to(f"../model/{file.name}")
    config = (model / "config.json").read_bytes().replace(b"\n", b"\r\n")
    (model / "config.json").write_bytes(codecs.BOM_UTF8 + config)
    assert f"vllm serve '{other}'" in tools.quantize(links, other)
    assert names_in(other) == names_in(out)
    assert all(file.read_bytes() == (out / file.name).read_bytes() for file in other.iterdir())


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{UP}.weight", torch.zeros(64, 64, dtype=torch.int8), "already quantized"),
        (f"{UP}.bias", torch.ones(64), f"{UP}.bias is unexpected"),
        ("v_head.summary.weight", torch.ones(1, 64), "v_head.summary.weight is unexpected"),
        ("module.lm_head.weight", torch.ones(320, 64), "stand for the same weight"),
        ("lm_head.weight", None, "lacks lm_head.weight"),
    ],
)
def test_a_wrong_tensor(name, tensor, message, model, refused):
    tensors = oracle.read_tensors(model) | {name: tensor}
    q.replace_tensors(model, {n: t.clone() for n, t in tensors.items() if t is not None})
    refused(message)


def test_wrong_arguments(model, out, refused, tmp_path):
    refused("Set it to at most 32", "--rank", 33)
    refused("AWQ has no low-rank correction", "--format", "awq", "--rank", 16)
    refused("NVFP4 has no low-rank correction", "--format", "nvfp4", "--rank", 16)
    refused("Give both", "--calibration-columns", "text")
    refused("cannot be read: No such file", "--calibration", tmp_path / "absent")
    refused("cannot be read: Is a directory", "--calibration", tmp_path)
    (tmp_path / "empty.txt").touch()
    refused("has 0 tokens", "--calibration", tmp_path / "empty.txt")
    (tmp_path / "pointer.txt").write_text(POINTER)
    refused("is a Git LFS pointer", "--calibration", tmp_path / "pointer.txt")
    refused("is no folder", source="~no such user/model")
    refused("is a file. Name the folder", source=model / "config.json")
    refused("is no folder", source=tmp_path / "absent")
    for wrong in (["--format", "int3"], ["--rank", -1]):
        assert tools.invoke(model, out, *wrong).exit_code == 2


def test_a_folder_in_use(out, refused):
    with output.new_output(out):
        refused("Another run is writing")
    out.touch()
    refused("is a file")
    out.unlink()
    out.mkdir()
    (out / ".notes").touch()
    refused("is not empty: it has .notes")


@pytest.mark.parametrize("format", tools.ALL_FORMATS)
def test_too_little_space_is_found_to_within_a_tenth(format, model, out, request, monkeypatch):
    def leave(free):
        usage = shutil.disk_usage(model)._replace(free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    tools.quantize(model, out, "--format", format)
    size = (out / "model.safetensors").stat().st_size
    shutil.rmtree(out)
    leave(size)
    tools.quantize(model, out, "--format", format)
    shutil.rmtree(out)
    leave(size * 9 // 10)
    request.getfixturevalue("refused")("Free some space", "--format", format)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (f"{UP}.weight", torch.nan),
        ("model.embed_tokens.weight", torch.inf),
        ("model.norm.weight", -torch.inf),
        ("lm_head.weight", torch.nan),
    ],
)
def test_a_weight_that_is_not_a_number_is_named(name, value, model, refused):
    change_tensor(model, name, lambda t: t.index_fill(0, torch.tensor(len(t) - 1), value))
    refused(f"{name} holds NaN or infinity")


def test_a_head_in_its_own_file_is_checked_too(model, refused):
    save_file({"mtp.fc.weight": torch.full((2,), torch.nan)}, model / "mtp.safetensors")
    refused("mtp.fc.weight holds NaN")


def test_a_weight_too_large_for_the_configs_dtype(model, refused):
    change_tensor(model, "model.norm.weight", lambda t: t * 1e6)
    q.update_config(model, dtype="float16")
    refused("model.norm.weight does not fit torch.float16")


def test_the_chosen_columns_are_calibrated_on(model, out, tmp_path):
    (tmp_path / "a.csv").write_text("id,french,english\n" + f"1,{'é ' * 40},{'e ' * 49}\n" * 5)
    args = (model, out, "--calibration", tmp_path / "a.csv")
    assert "which of 'id', 'french', 'english'" in tools.invoke(*args).stderr
    log = tools.invoke(*args, "--calibration-columns", "english").stderr
    assert "Columns not calibrated on: 'id', 'french'." in log
    assert "Calibrating on 500 tokens" in log


def test_pickles_and_shards_give_the_same_tensors(model, out, tmp_path, monkeypatch):
    tools.quantize(model, out)
    torch.save(oracle.read_tensors(model), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    monkeypatch.setattr(output, "SHARD_BYTES", 50_000)
    tools.quantize(model, tmp_path / "shards")
    assert len(list((tmp_path / "shards").glob("model-*-of-*.safetensors"))) > 2
    assert not (tmp_path / "shards/pytorch_model.bin").exists()
    expected, got = oracle.read_tensors(out), oracle.read_tensors(tmp_path / "shards")
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
