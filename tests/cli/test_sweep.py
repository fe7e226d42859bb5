"""`vllm-loop sweep` around an engine that is a stand-in: options, the journal and the report."""

import contextlib
import json
import math
import os
import shlex
from types import SimpleNamespace

import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.support import families, goldens
from vllm_loop_plugin.cli import app
from vllm_loop_plugin.tools.sweep import pipeline


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    families.write_model("llama", folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """Each token's loss is 2, plus the plan's entry in `changes`, or else 0.05."""
    engine = SimpleNamespace(changes={}, scored=[], check=lambda _: None)
    engine.load = lambda batch: vars(engine).update(size=sum(len(w.scored) for w in batch))

    def losses(repeat):
        engine.scored.append(repeat)
        return [2 + engine.changes.get(repeat[:2], 0.05) * (repeat.end > 0)] * engine.size

    engine.losses = losses
    monkeypatch.setattr(pipeline, "running_engine", lambda _: contextlib.nullcontext(engine))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # or the command would quieten later tests
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("Twenty-one characters")
    return engine


def sweep(model, flags=""):
    words = ["sweep", str(model), "--text", "text.txt", *shlex.split(flags)]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_the_map_the_verdict_and_the_commands(model, engine):
    engine.changes = {(2, 4): -0.1, (3, 4): 0.005, (1, 2): math.nan}
    flags = "--layers 1:4 --scales 0.5 --hf-token SECRET --dtype float32 --hf-overrides.a 1"
    shown = sweep(model, f"{flags} --plot map.png").stdout
    assert "start  2   4  end\n    1  # + +\n    2    + *\n    3      .\n" in shown
    assert "better beyond the uncertainty: 1." in shown
    serve, export = map(shlex.split, shown.splitlines()[-2:])
    assert serve[2:-1] == [
        str(model),
        "--dtype",
        "float32",
        "--model-impl",
        "vllm",
        "--hf-overrides",
    ]
    plan = {"start": 2, "end": 4, "eval_count": 2, "scale": 0.5}
    overrides = {"a": 1, "architectures": ["LoopedForCausalLM"], "loop_settings": plan}
    assert json.loads(serve[-1]) == overrides
    assert " ".join(export[4:12]) == "--plan 0:4,2:4@0.5,4:6 # serve it with the same"
    assert export[12] == "--hf-overrides,"
    colours = {colour: n for n, colour in Image.open("map.png").convert("RGB").getcolors(1 << 16)}
    assert colours[0xFD, 0xAE, 0x61] > 2 * colours[0x21, 0x66, 0xAC] > 20_000  # three cells to one


def test_it_says_when_no_plan_is_better(model, engine):
    assert "No plan is better than the unlooped model" in sweep(model).stdout


def test_json(model, engine):
    engine.changes = {(4, 5): math.nan}
    report = json.loads(sweep(model, "--json --layers 4:").stdout)
    assert (report["tokens"], report["baseline"]) == (20, pytest.approx(math.exp(2)))
    perplexities = [plan["perplexity"] for plan in report["plans"]]
    assert perplexities == [pytest.approx(math.exp(2.05))] * 2 + [None]
    assert report["plans"][2]["loop_settings"] == {
        "start": 4,
        "end": 5,
        "eval_count": 2,
        "scale": 1,
    }


def test_scores_are_reused_only_for_the_same_weights_text_and_flags(model, engine, tmp_path):
    def new_scores(flags):
        engine.scored.clear()
        assert sweep(model, flags).exit_code == 0
        return len(engine.scored)

    assert [new_scores(f"--layers {layers}") for layers in ("4:", "4:", "3:")] == [4, 0, 3]
    for dtype in ("float32", "float16"):
        (tmp_path / "flags.yaml").write_text(f"dtype: {dtype}")
        assert new_scores("--layers 4: --config flags.yaml") == 4
    os.utime(model / "model.safetensors", (1, 1))
    assert new_scores("--layers 4:") == 4
    (tmp_path / "text.txt").write_text("Twenty-two characters")
    assert new_scores("--layers 4:") == 4


def test_a_damaged_journal_is_named(model, engine, tmp_path):
    sweep(model)
    (journal,) = tmp_path.rglob("*.sqlite")
    journal.write_text("no database" * 100)
    assert str(journal) in sweep(model).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--layers 3-5", "Set it to A:B"),
        ("--layers 2:7", "the model has 6 layers"),
        ("--layers 3:3", "the model has 6 layers"),
        ("--passes 1", "integers from 2"),
        ("--passes 2.5", "integers from 2"),
        ("--passes 500", "the limit is 1024"),
        ("--scales nan", "numbers from 0 to 10"),
        ("--scales ,", "numbers from 0 to 10"),
        ("--plot map.txt", "ends in .png"),
        ("--plot absent/map.png", "no folder"),
        ("--text absent.txt", "absent.txt cannot be read"),
        ("--text-columns a", "--text-columns"),
        ("--max-tokens 4", "Raise --max-tokens"),
        ("--passes=2 1", "--passes is '2,1'"),
        ("--hf-overrides {bad", "Set it to a JSON object"),
        ("--model other", "a second model"),
        ("--scale 0.5", "unrecognized arguments: --scale"),
        ("--pipeline-parallel-size 2", "Use --tensor-parallel-size"),
        ("--enable-lora", "Merge the adapter"),
    ],
)
def test_bad_input_is_refused_before_an_engine_starts(flags, cause, model, engine):
    result = sweep(model, flags)
    assert (result.exit_code, result.stdout, engine.scored) == (1, "", [])
    assert cause in result.stderr


def test_a_model_with_its_own_loop_is_refused(engine, tmp_path):
    assert "a loop of its own" in sweep(goldens.write_case("release", tmp_path / "model")).stderr
