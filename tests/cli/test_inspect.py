"""`vllm-loop inspect` as a user meets it."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from tests.support import ROOT, SMOLLM, families, goldens, hub, published
from tests.support.quantize import update_config
from vllm_loop_plugin import __version__
from vllm_loop_plugin.cli import app
from vllm_loop_plugin.tools.inspect import report as _imported_with_the_tests_settings  # noqa: F401

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
PROGRAM = [sys.executable, "-c", "from vllm_loop_plugin.cli import app; app()"]


def inspect(*arguments):
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout or result.stderr


def report(folder):
    status, output = inspect(folder, "--json")
    found = json.loads(output)
    assert status == bool(found["problems"])
    return {key: value for key, value in found.items() if key not in ("model", "command")}


@pytest.fixture
def folder(tmp_path):
    families.write_model("llama", tmp_path / "my modèle")
    return tmp_path / "my modèle"


def test_the_picture_and_the_command(tmp_path):
    published.nvfp4_w4a16(tmp_path)
    status, output = inspect(tmp_path, "--gpu-memory", 24, "--max-model-len", 100)
    assert status == 0
    assert "\x1b" not in output
    for part in ("..++++..  layers 2-5", "^^^^", "RRRKRRRK", "NVFP4", "mtp", "--max-model-len 100"):
        assert part in output


@pytest.mark.full
def test_a_hub_name_needs_no_weights_and_prints_only_json(tmp_path):
    published.awq(tmp_path / "model")
    with hub.mock_hub(tmp_path / "model", tmp_path / "cache") as environment:
        command = [*PROGRAM, "inspect", hub.NAME, "--json"]
        found = subprocess.run(command, env=os.environ | environment, capture_output=True)
    assert json.loads(found.stdout).items() >= report(tmp_path / "model").items(), found.stderr
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_a_revision_is_followed_and_offline_mode_is_named(folder, tmp_path):
    with hub.mock_hub_in_process(folder, tmp_path / "cache"):
        status, output = inspect(hub.NAME, "--revision", hub.TAG)
        assert (status, f"vllm serve {hub.NAME} --revision {hub.TAG}" in output) == (0, True)
        assert not list((tmp_path / "cache").rglob("*.safetensors"))
        assert not list((tmp_path / "cache").rglob("refs/main"))
        constants.HF_HUB_OFFLINE = True  # The mock puts it back.
        status, output = inspect(hub.NAME, "--revision", hub.TAG)
        assert (status, "offline mode" in output, "git lfs" in output) == (1, True, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([hub.NAME], "is gated"),
        (["example/lop"], "the Hub has no such model"),
        ([hub.NAME, "--revision", "v9"], "has no revision 'v9'"),
    ],
)
def test_each_refusal_of_the_hub_is_named(arguments, cause, folder, tmp_path):
    with hub.mock_hub_in_process(folder, tmp_path / "cache", token="right"):
        status, output = inspect(*arguments)
    assert (status, cause in output) == (1, True)


def test_symlinks_and_windows_line_ends_change_nothing(folder, tmp_path):
    clean, config = report(folder), folder / "config.json"
    config.write_bytes(b"\r\n" + config.read_bytes().replace(b"\n", b"\r\n\r\n"))
    (tmp_path / "snapshot").mkdir()
    for file in folder.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert report(tmp_path / "snapshot") == clean
    assert clean["problems"] == []


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", lambda old: old.decode().encode("utf-8-sig"), "a byte-order mark"),
        ("config.json", lambda old: old.decode().encode("utf-16"), "is utf-16"),
        ("config.json", lambda old: old.replace(b"{", b'{"by": "Ren\xe9",', 1), "is not UTF-8"),
        ("config.json", lambda old: old[:50], "is not JSON"),
        ("config.json", lambda old: b"[" * 10**5, "is not JSON"),
        ("config.json", lambda old: b"[]", "holds no JSON object"),
        ("config.json", lambda old: LFS_POINTER, "git lfs pull"),
        ("tokenizer.json", lambda old: old[:500], "is not JSON"),
        ("tokenizer_config.json", lambda old: old.decode().encode("utf-8-sig"), "byte-order mark"),
        ("model.safetensors", lambda old: old[: len(old) // 2], "cut short"),
        ("model.safetensors", lambda old: LFS_POINTER, "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(file, damage, cause, folder):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    (problem,) = report(folder)["problems"]
    assert file in problem
    assert cause in problem


@pytest.mark.parametrize("file", ["added_tokens.json", "preprocessor_config.json", "vocab.json"])
def test_the_other_files_that_a_start_reads(file, folder):
    (folder / file).write_text("{")
    assert bool(report(folder)["problems"]) == (file != "vocab.json")
    (folder / "tokenizer.json").unlink()
    assert f"{file} is not JSON" in report(folder)["problems"][0]


@pytest.mark.parametrize("file", ["loop-Q4_K_M.gguf", "Q8_0/loop-00001-of-00002.gguf"])
def test_gguf_is_named_with_the_remedy(file, folder):
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_bytes(b"GGUF\3\0\0\0")
    assert report(folder)["problems"] == []
    problems = report(folder / file)["problems"]
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
        problems += report(folder)["problems"]
    assert ["is in GGUF" in problem and "AWQ" in problem for problem in problems] == [True] * 3


def test_a_damaged_draft_head_outside_the_index_is_only_a_warning(tmp_path):
    goldens.write_case("release", tmp_path)
    clean = report(tmp_path)
    (tmp_path / "mtp.safetensors").write_bytes(LFS_POINTER)
    found = report(tmp_path)
    assert found | {"warnings": []} == clean | {"draft_heads": {}, "problems": []}
    assert "mtp.safetensors is missing, cut short" in found["warnings"][0]
    assert f"Warning: {found['warnings'][0]}" in inspect(tmp_path)[1]
    (tmp_path / "model.safetensors.index.json").unlink()  # now vLLM reads every file
    assert "mtp.safetensors" in report(tmp_path)["problems"][0]


def test_a_file_is_not_looked_for_on_the_hub(folder):
    (problem,) = report(folder / "model.safetensors")["problems"]
    assert "is a file. Name the folder" in problem


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_hidden_layers": "many"},
        {"num_hidden_layers": 10**9},
        {"num_attention_heads": 0, "loop_settings": {"slices": [[0, 6], [1, 2]]}},
        {"hidden_size": -1},
        {"max_position_embeddings": None},
        {"quantization_config": [1]},
        {"architectures": 3},
        {"layer_types": ["full_attention"]},
    ],
    ids=str,
)
def test_a_senseless_config_is_a_problem_and_no_traceback(overrides, folder):
    status, output = inspect(folder, "--hf-overrides", json.dumps(overrides))
    assert (status, "Problems" in output) == (1, True)


@pytest.mark.parametrize("flags", [("--hf-overrides", "{"), ("--gpu-memory", "0")])
def test_a_wrong_argument(flags, folder):
    status, output = inspect(folder, *flags)
    assert (status, flags[0] in output) == (2, True)


def test_version_names_what_a_bug_report_needs():
    lines = CliRunner().invoke(app, ["--version"]).output.splitlines()
    found = dict(line.split(maxsplit=1) for line in lines)
    assert found["vllm-loop-plugin"] == __version__
    assert found["vllm"][0].isdigit()
    assert "gpu" in found


def test_a_published_merge_is_shown_and_is_in_the_command(folder):
    page = (ROOT / "docs/plans.md").read_text()
    (folder / "merge.yml").write_text(page.partition("```yaml")[2].partition("```")[0])
    deeper = ("--hf-overrides", '{"num_hidden_layers": 30}')
    arguments = ["inspect", str(folder), "--plan", str(folder / "merge.yml"), "--json", *deeper]
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    found = json.loads(result.stdout)
    assert (found["visits"], found["scales"]) == (36, [1, 0.5, 1])
    assert '"loop_settings": {"slices": [[0, 18], [12, 18, 0.5], [18, 30]]}' in found["command"]
    assert f"was written for {SMOLLM}" in result.stderr


def test_a_plan_replaces_the_stored_one_whole(folder):
    update_config(folder, loop_settings={"start": 1, "end": 2, "eval_count": 3, "scale": 0.5})
    status, output = inspect(folder, "--json", "--plan", '{"start": 2, "end": 4, "eval_count": 2}')
    found = json.loads(output)
    assert (status, found["visits"], set(found["scales"])) == (0, 8, {1})


@pytest.mark.parametrize(
    ("arguments", "expected", "cause"),
    [
        (["0:6", "--hf-overrides", '{"loop_settings": {}}'], 2, "--plan"),
        (["0-5"], 2, "is not START:END"),
        (["0:7", "--json"], 1, '"problems": [\n    "--plan 0:7: '),
    ],
)
def test_a_wrong_plan(arguments, expected, cause, folder):
    status, output = inspect(folder, "--plan", *arguments)
    assert (status, cause in output) == (expected, True)
