import importlib
import io
from unittest import mock

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from tests.support import omni
from vllm_loop_plugin.cli import app
from vllm_loop_plugin.speech.api import offline


@pytest.fixture
def run(monkeypatch):
    # Set here, so that the command's defaults do not outlast the test.
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    return lambda *arguments: CliRunner().invoke(app, ["speak", *map(str, arguments)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return omni.write_checkpoint(tmp_path_factory.mktemp("modèle omni"))


@pytest.mark.parametrize(
    ("words", "name", "message"),
    [
        (["Hi"], "out.ogg", "must end in one of: .mp3"),
        (["Hi"], "absent/out.wav", "cannot be written"),
        ([" "], "out.wav", "Give some text"),
        (["a" * 4097], "out.wav", "at most 4096 characters"),
        (["Hi", "--speed", "5"], "out.wav", "less than or equal to 4"),
        (["Hi", "--voice", "bob"], "out.wav", "aiden, chelsie, ethan"),
    ],
)
def test_bad_arguments_are_refused_before_the_wait(run, model, tmp_path, words, name, message):
    result = run(model, *words, "-o", tmp_path / name)
    assert result.exit_code == 1
    assert message in result.output
    assert "Starting vLLM" not in result.output
    assert not list(tmp_path.iterdir())


def test_the_file_is_written(run, model, tmp_path):
    speech = offline.Speech(np.linspace(-1, 1, 24_000), np.zeros((13, 16)), "stop")
    with (
        mock.patch.object(importlib.import_module("vllm_loop_plugin.cli.speak"), "_start_engine"),
        mock.patch.object(offline, "speak", return_value=[speech]) as called,
    ):
        options = "--voice", "aiden", "--seed", 3, "--speed", 2
        result = run(model, "Hi", "-o", tmp_path / "out.FLAC", *options)
    assert called.call_args.args[1] == [{"input": "Hi", "voice": "aiden", "seed": 3, "speed": 2}]
    heard, _ = soundfile.read(io.BytesIO((tmp_path / "out.FLAC").read_bytes()))
    assert np.abs(heard - speech.audio).max() < 1e-4
    assert result.exit_code == 0


@pytest.mark.gpu
@pytest.mark.engine
@pytest.mark.full
def test_from_a_checkpoint_to_a_file(run, model, tmp_path):
    result = run(model, "Hi", "-o", tmp_path / "out.wav", "--seed", 1)
    assert result.exit_code == 0, result.output
    assert soundfile.read(tmp_path / "out.wav")[0].std() > 0.01
