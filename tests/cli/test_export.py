"""`vllm-loop export`: the folder that it writes, bad input, and runs that are cut short."""

import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from typer.testing import CliRunner

from tests.support import families
from tests.support import quantize as q
from tests.support.hub import NAME, TAG, mock_hub_in_process
from vllm_loop_plugin.cli import app
from vllm_loop_plugin.tools.folders.output import Output

PLAN = ("--plan", "0:2,1:2@0.5")
both_kinds = pytest.mark.parametrize("kind", [(), ("--expand",)], ids=["looped", "expanded"])


def invoke(*args):
    hidden = {"fla", "causal_conv1d", "mamba_ssm"} - sys.modules.keys()
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, ["export", *map(str, args)], catch_exceptions=False)
    for package in hidden:
        sys.modules.pop(package, None)
    return result


@pytest.fixture
def model(tmp_path):
    families.write_model("llama", tmp_path / "model", num_hidden_layers=2)
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refused(model, out):
    def check(message, *args):
        before = sorted(out.parent.rglob("*"))
        result = invoke(model, out, *args)
        assert (result.exit_code, result.stdout) == (1, "")
        assert message in result.stderr
        assert sorted(out.parent.rglob("*")) == before

    return check


@both_kinds
def test_it_shares_nothing_private(kind, model, out):
    (model / ".env").write_text("HF_TOKEN=hf_private")
    (model / "README.md").write_text(f"Trained in {model}")
    trainer = {"output_dir": str(model), "hub_token": "hf_private", "epochs": 3}
    q.update_config(model, _name_or_path=str(model), trainer=trainer)
    result = invoke(model, out, *PLAN, *kind)
    assert result.stdout.endswith(f"Serve it:  vllm serve {out}\n")
    assert "Not copied, since serving does not need them: .env, README.md" in result.stderr
    everything = b"".join(file.read_bytes() for file in out.iterdir())
    assert b"hf_private" not in everything
    assert bytes(model.parent) not in everything
    assert q.read_config(out)["trainer"] == {"epochs": 3}
    assert "`0:2,1:2@0.5`" in (out / "README.md").read_text()


def test_a_model_on_the_hub_is_named_in_the_card(model, out, tmp_path):
    with mock_hub_in_process(model, tmp_path / "cache"):
        assert "has no revision" in invoke(NAME, out, *PLAN, "--revision", "absent").stderr
        assert invoke(NAME, out, *PLAN, "--revision", TAG).exit_code == 0
    assert f'base_model: "{NAME}"' in (out / "README.md").read_text()
    assert not any(file.is_symlink() for file in out.iterdir())


def test_the_plan_in_the_config_is_the_default(model, out, refused):
    refused("Give a plan with --plan")
    q.update_config(model, loop_settings={"start": 0, "end": 1, "eval_count": 3})
    assert "4 visits of 2 stored layers" in invoke(model, out).stdout


def test_bad_input_is_refused(model, out, refused):
    refused("0 <= start < end <= 2", "--plan", "0:3")
    index = model / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "model.safetensors", "b": "../other"}}))
    refused("outside the model", *PLAN)
    index.unlink()
    os.truncate(model / "model.safetensors", 1000)
    refused("cut short", *PLAN)
    shutil.copytree(model, out)
    refused("is not empty", *PLAN)


@both_kinds
def test_a_full_disk_is_refused(kind, refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    refused("has room for 1.0 MB", *PLAN, *kind)


def test_sigterm_leaves_nothing(model, out, monkeypatch):
    monkeypatch.setattr(Output, "finish", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert invoke(model, out, *PLAN).exit_code == 128 + signal.SIGTERM
    assert not out.exists()
