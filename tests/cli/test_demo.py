import os
import re
import subprocess
import sys
from unittest import mock

import pytest
from typer.testing import CliRunner

from tests.support import families, family_goldens, goldens
from tests.support.engine import SMALL_ENGINE, engine_environment
from tests.support.quantize import update_config
from tests.support.v2_runner import V2_ENVIRONMENT
from vllm_loop_plugin.cli import app


def vllm_loop(*args, **variables):
    command = [sys.executable, "-c", "from vllm_loop_plugin.cli import app; app()", *args]
    environment = engine_environment(SMALL_ENGINE) | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.engine
@pytest.mark.cpu
@pytest.mark.hub
def test_demo_loops_smollm_and_answers():
    result = vllm_loop("demo", "--prompt", "What is the capital of France?", "--max-tokens", "12")
    assert result.returncode == 0, result.stderr
    assert "33 visits of 30 stored layers: 0-1, 2-4, 2-4@0.25, 5-29" in result.stdout
    assert "..+++........................." in result.stdout
    assert "Paris" in result.stdout


@pytest.mark.engine
@pytest.mark.cpu
def test_demo_keeps_a_checkpoints_own_plan(tmp_path):
    result = vllm_loop("demo", goldens.write_case("four-streams", tmp_path), "--max-tokens", "8")
    assert result.returncode == 0, result.stderr
    assert "18 visits of 8 stored layers: 0-1, (2-6) x3, 7" in result.stdout
    assert result.stdout.partition("> Why is the sky blue?")[2].strip()


@pytest.mark.engine
@pytest.mark.cpu
def test_demo_fits_the_context_of_a_deep_loop_to_its_cache(tmp_path):
    """A token takes 1 MiB of cache, so 2048 of them would not fit."""
    sizes = {"n_embd": 512, "n_heads": 8, "num_key_value_heads": 8, "block_size": 4096}
    folder = family_goldens.write_case("huginn", tmp_path, mean_recurrence=255, **sizes)
    result = vllm_loop("demo", folder, "--max-tokens", "2")
    assert result.returncode == 0, result.stderr
    assert "512 visits of 4 stored layers" in result.stdout
    assert "trust_remote_code" not in result.stdout + result.stderr


@pytest.mark.engine
def test_demo_answers_at_each_depth(tmp_path):
    folder = family_goldens.write_case("ouro", tmp_path)
    result = vllm_loop(
        "demo", folder, "--depths", "--max-tokens", "6", COLUMNS="130", **V2_ENVIRONMENT
    )
    assert result.returncode == 0, result.stderr
    heads, answers, *_, times = re.findall(r"^[┃│] (.*) [┃│]$", result.stdout, re.M)
    assert re.findall(r"\d pass\w*", heads) == ["1 pass", "2 passes", "3 passes", "4 passes"]
    assert len({answer.strip() for answer in answers.split("│")}) > 1
    assert times.count("ms a token") == 4


@pytest.mark.parametrize(("name", "impl"), [("Qwen3", "vllm"), ("Unlisted", "auto")])
def test_demo_leaves_an_unlisted_model_its_fallback(name, impl, tmp_path):
    families.write_model("qwen3", tmp_path)
    update_config(tmp_path, architectures=[f"{name}ForCausalLM"])
    with mock.patch.dict(os.environ), mock.patch("vllm.LLM", side_effect=OSError) as start:
        result = CliRunner().invoke(app, ["demo", str(tmp_path)], catch_exceptions=False)
    assert start.call_args.kwargs["model_impl"] == impl
    assert f"--model-impl {impl}" in result.output


def test_demo_on_an_empty_folder_says_so_without_a_traceback(tmp_path):
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, ["demo", str(tmp_path)], catch_exceptions=False)
    assert (result.exit_code, "has no config.json" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("file", "encoding", "cause"),
    [
        ("config.json", "utf-8-sig", "config.json starts with a byte-order mark"),
        ("config.json", "utf-16", "config.json is utf-16"),
        ("tokenizer_config.json", "utf-16", "tokenizer_config.json is utf-16"),
        ("model.gguf", "utf-8", "is in GGUF"),
    ],
)
def test_demo_names_what_is_wrong_with_a_file(file, encoding, cause, tmp_path):
    (tmp_path / file).write_text("{}", encoding)
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, ["demo", str(tmp_path)], catch_exceptions=False)
    assert (result.exit_code, cause in result.output) == (1, True)


def test_demo_refuses_a_missing_vocabulary(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, ["demo", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 1
    assert "has no tokenizer.json" in result.output


def test_demo_starts_with_the_given_plan_in_place_of_a_stored_one(tmp_path):
    families.write_model("llama", tmp_path)
    update_config(tmp_path, loop_settings={"start": 1, "end": 2, "eval_count": 3})
    arguments = ["demo", str(tmp_path), "--plan"]
    with mock.patch.dict(os.environ), mock.patch("vllm.LLM", side_effect=OSError) as start:
        refused = CliRunner().invoke(app, [*arguments, "0:7"], catch_exceptions=False)
        assert (refused.exit_code, "end <= 6" in refused.stderr, start.called) == (1, True, False)
        result = CliRunner().invoke(app, [*arguments, "0:4,2:6@0.5"], catch_exceptions=False)
    plan = {"slices": [[0, 4], [2, 6, 0.5]]}
    assert start.call_args.kwargs["hf_overrides"]["loop_settings"] == plan
    assert "[2, 6, 0.5]" in result.stdout
