"""What `vllm-loop quantize` writes and copies, and what a failed run leaves."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.cli.quantize.support import POINTER, PROGRAM, UP, change_tensor, names_in
from tests.support import oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.hub import NAME, TAG, mock_hub
from vllm_loop_plugin.tools.folders import output
from vllm_loop_plugin.tools.quantize import pipeline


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


def test_local_paths_and_access_tokens_are_dropped(model, out):
    q.update_config(model, _name_or_path="/home/private", hf_token="private")
    file = model / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"name_or_path": "/home/private"}))
    tools.quantize(model, out, "--format", "nvfp4")
    assert [n for n in ("config.json", file.name) if "private" in (out / n).read_text()] == []
