"""`vllm-loop quantize`: the folder that it writes, bad input, and runs that are cut short."""

import codecs
import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import families, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.hub import NAME, TAG, mock_hub
from tests.tools.export.support import export
from vllm_loop_plugin.tools.folders import output
from vllm_loop_plugin.tools.inspect.report import inspect_model
from vllm_loop_plugin.tools.quantize import pipeline

PROGRAM = [sys.executable, "-c", "from vllm_loop_plugin.cli import app; app()", "quantize"]
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
UP = "model.layers.1.mlp.up_proj"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.fixture
def model(tmp_path):
    families.write_model("llama", tmp_path / "model", **SMALL)
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refused(model, out, monkeypatch):
    """Checks a refusal: before the long work, with a message, and leaving nothing."""
    monkeypatch.setattr(pipeline, "calibrated_layers", lambda *_: pytest.fail("too late"))

    def check(message, *args, source=model):
        before = sorted(out.parent.rglob("*"))
        result = tools.invoke(source, out, *args)
        assert result.exit_code == 1
        assert message in result.stderr
        assert sorted(out.parent.rglob("*")) == before

    return check


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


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


def change_tensor(model, name, change):
    tensors = {name: tensor.clone() for name, tensor in oracle.read_tensors(model).items()}
    q.replace_tensors(model, tensors | {name: change(tensors[name])})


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


def test_a_loss_that_is_not_finite_leaves_nothing(model, out):
    change_tensor(model, "lm_head.weight", lambda t: t.sign() * 3e38)
    result = tools.invoke(model, out, "--calibration", tools.write_text(out.parent))
    assert result.exit_code == 1
    assert "the loss cannot be measured" in result.stderr
    assert not out.exists()


def test_a_tensor_that_is_not_finite_is_never_written(out):
    scales = torch.tensor([1, torch.nan]).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="NaN or infinity in wscales"), output.new_output(out) as o:
        o.add({"wscales": scales})


def test_a_log_gets_a_line_for_each_layer_before_the_next_begins(model, out, monkeypatch):
    def quantize_layer(*args, original=pipeline.quantize_layer):
        print("A layer begins", file=sys.stderr)
        return original(*args)

    monkeypatch.setattr(pipeline, "quantize_layer", quantize_layer)
    log = tools.invoke(model, out, "--calibration", tools.write_text(out.parent)).stderr
    assert [line.partition(" (")[0] for line in log.splitlines()[-6:]] == [
        *("A layer begins", "Quantizing layers: 1/2", "A layer begins", "Quantizing layers: 2/2"),
        *("Comparing: 1/2", "Comparing: 2/2"),
    ]


def test_the_chosen_columns_are_calibrated_on(model, out, tmp_path):
    (tmp_path / "a.csv").write_text("id,french,english\n" + f"1,{'é ' * 40},{'e ' * 49}\n" * 5)
    args = (model, out, "--calibration", tmp_path / "a.csv")
    assert "which of 'id', 'french', 'english'" in tools.invoke(*args).stderr
    log = tools.invoke(*args, "--calibration-columns", "english").stderr
    assert "Columns not calibrated on: 'id', 'french'." in log
    assert "Calibrating on 500 tokens" in log


def test_only_what_a_model_needs_is_copied_and_the_rest_is_listed(model, out):
    needed = {"LICENSE.txt", "NOTICE", "merges.txt", "additional_chat_templates/tools.jinja"}
    private = {"train_data.json", "credentials.json", "wandb_config.json", "notes.txt", ".env"}
    private |= {"train.py", "LICENSE_KEY.txt", "classifier.model", "prompt.jinja", "README.md"}
    private |= {"additional_chat_templates/notes.txt"}
    before = set(names_in(model))
    for name in (*needed, *private, "runs/tokenizer.json", "mtp/log.txt"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text("{}")
    log = tools.invoke(model, out, "--calibration", tools.write_text(out.parent)).stderr
    written = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert written == before | needed | {"model.safetensors.index.json"}
    (listed,) = (line.partition(": ")[2] for line in log.splitlines() if "Not copied" in line)
    assert set(listed.split(", ")) == private | {"runs/", "mtp/"}


def test_an_embedding_model_keeps_its_pooling(model, out):
    from vllm.transformers_utils.config import get_pooling_config

    module = {"idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    (model / "modules.json").write_text(json.dumps([module]))
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    tools.quantize(model, out)
    assert "MEAN" in get_pooling_config(str(out)).values()


def test_a_write_that_fails_midway_leaves_nothing(model, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        result = tools.invoke(model, out / "nested", "--calibration", tools.write_text(out.parent))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 1
    assert "File too large" in result.stderr
    assert not out.exists()


def test_a_failure_while_the_files_move_into_place_leaves_nothing(model, out, monkeypatch):
    def rename(path, target, original=Path.rename):
        if target == out / "config.json":
            assert (out / "model.safetensors").exists()  # The config comes last.
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    result = tools.invoke(model, out, "--calibration", tools.write_text(out.parent))
    assert "No space left on device" in result.stderr
    assert not out.exists()


@pytest.mark.parametrize(
    "stop", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_a_killed_run_leaves_no_model_and_the_next_one_succeeds(stop, model, out):
    with subprocess.Popen([*PROGRAM, model, out]) as process:
        while process.poll() is None and not any(out.rglob("tokenizer.json")):
            time.sleep(0.01)
        process.send_signal(stop)
    assert process.returncode in (-stop, 128 + stop)
    assert names_in(out) == [output.STAGING] if stop == signal.SIGKILL else not out.exists()
    tools.quantize(model, out)
    assert set(names_in(out)) == {*names_in(model), "model.safetensors.index.json"}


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


def test_a_model_on_the_hub_is_fetched_without_its_other_copies(model, out, tmp_path):
    (model / "pytorch_model.bin").write_text("another copy")
    (model / "LICENSE").write_text("terms")
    save_file({"mtp.fc.weight": torch.ones(2)}, model / "mtp.safetensors")
    with mock_hub(model, tmp_path / "cache") as environment:
        command = [
            *PROGRAM,
            NAME,
            out,
            "--revision",
            TAG,
            "--calibration",
            tools.write_text(tmp_path),
        ]
        subprocess.run(command, env=os.environ | environment, check=True)
    assert not any((tmp_path / "cache").rglob("*.bin"))
    assert [path.name for path in (tmp_path / "cache").rglob("refs/*")] == [TAG]
    assert {"LICENSE", "mtp.safetensors", "tokenizer.json", "config.json"} < set(names_in(out))
    assert not any(path.is_symlink() for path in out.iterdir())


def test_an_mtp_head_is_copied_whatever_its_file_is_called(model, out):
    for name in ("model-mtp", "extra"):
        save_file({"mtp.fc.weight": torch.ones(2)}, model / f"{name}.safetensors")
    save_file({"norm.weight": torch.ones(2)}, model / "consolidated.safetensors")
    (model / "other.safetensors").write_text(POINTER)
    tools.quantize(model, out)
    assert {path.stem for path in out.glob("*.safetensors")} == {"model", "model-mtp", "extra"}


def test_a_checkpoints_own_code_is_copied_and_never_run(model, out):
    (model / "own.py").write_text("from .helper import x\nraise SystemExit('it ran')")
    for name in ("helper.py", "train.py"):
        (model / name).write_text("raise SystemExit('it ran')")
    (model / "tokens.py").write_text(
        'VOCAB_FILES_NAMES = {"vocab_file": "my.model"}\nexit("it ran")'
    )
    for name in ("my.model", "other.model"):
        (model / name).write_text("pieces")
    q.update_config(model, auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokens.Own", None]}}
    (model / "tokenizer_config.json").write_text(json.dumps(own))
    result = tools.invoke(model, out, "--calibration", tools.write_text(model))
    assert result.exit_code == 0, result.output
    assert {path.stem for path in out.glob("*.py")} == {"own", "helper", "tokens"}
    assert [path.name for path in out.glob("*.model")] == ["my.model"]
    assert f"vllm serve {out} --trust-remote-code" in result.stdout
    assert "calibration.txt" not in names_in(out)


@pytest.mark.parametrize(("stored", "written"), [("float16", "float16"), ("float32", "bfloat16")])
def test_the_16_bit_tensors_have_the_dtype_that_will_be_served(stored, written, model, out):
    tensors = oracle.read_tensors(model)
    q.replace_tensors(model, {name: t.to(getattr(torch, stored)) for name, t in tensors.items()})
    q.update_config(model, dtype=stored)
    tools.quantize(model, out, "--rank", 5)
    assert oracle.read_tensors(out)[f"{UP}.proj_up"].dtype == getattr(torch, written)
    assert q.read_config(out)["quantization_config"]["rank"] == 5


def test_a_plan_is_calibrated_on_and_stored(model, out, tmp_path):
    plan = {"slices": [[0, 2], [0, 2, 0.5]]}
    tools.quantize(model, tmp_path / "unlooped", "--format", "nvfp4")
    summary = tools.quantize(model, out, "--format", "nvfp4", "--plan", "0:2,0:2@0.5")
    assert summary.strip().endswith(f"vllm serve {out}")
    assert q.read_config(out)["loop_settings"] == plan
    assert "loop_settings" not in q.read_config(model)
    q.update_config(model, loop_settings=plan)
    tools.quantize(model, tmp_path / "looped", "--format", "nvfp4")
    given, looped, unlooped = (
        oracle.read_tensors(folder)[f"{UP}.weight_packed"]
        for folder in (out, tmp_path / "looped", tmp_path / "unlooped")
    )
    assert (given.equal(looped), given.equal(unlooped)) == (True, False)


def test_a_plan_stays_guarded_as_in_an_export(model, out, tmp_path):
    export(model, tmp_path / "export", {"slices": [[0, 2], [0, 2]]})
    tools.quantize(tmp_path / "export", out, "--format", "nvfp4")
    tools.quantize(model, tmp_path / "given", "--format", "nvfp4", "--plan", "0:2,0:2")
    for folder in (out, tmp_path / "given"):
        config = q.read_config(folder)
        assert (config["model_type"], "quantization_config" in config) == ("vllm-loop-plugin", True)
        report = inspect_model(str(folder), {})
        assert (report.visits, report.problems) == (4, [])


def test_local_paths_and_access_tokens_are_dropped(model, out):
    q.update_config(model, _name_or_path="/home/private", hf_token="private")
    file = model / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"name_or_path": "/home/private"}))
    tools.quantize(model, out, "--format", "nvfp4")
    assert [n for n in ("config.json", file.name) if "private" in (out / n).read_text()] == []


def test_a_wrong_plan(refused, tmp_path):
    refused("is not START:END", "--plan", "0-1")
    refused("end <= 2", "--plan", "0:3")
    families.write_model("qwen3_5_text", tmp_path / "hybrid")
    refused("visits no full_attention layer", "--plan", "0:2", source=tmp_path / "hybrid")
