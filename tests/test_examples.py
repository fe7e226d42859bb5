import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys

import httpx
import openai
import pytest

from tests.support import ROOT, SMOLLM, families, goldens
from tests.support.engine import SMALL_ENGINE, engine_environment

engine, full, hub = pytest.mark.engine, pytest.mark.full, pytest.mark.hub
ENGINE_ARGS = SMALL_ENGINE | {"distributed_executor_backend": "uni"}

# The publisher's code cannot be shipped, so the tests' oracle takes its place in the checkpoint.
REMOTE_CODE = """
from pathlib import Path
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration
from tests.support import oracle

class SenseNovaLoopConfig(Qwen3_5Config):
    model_type = "sensenova_loop"

class SenseNovaLoopForConditionalGeneration(Qwen3_5ForConditionalGeneration):
    config_class = SenseNovaLoopConfig

    @classmethod
    def from_pretrained(cls, folder, **_):
        return oracle.sensenova(Path(folder))
"""


def run_example(name, *arguments, **environment):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, ROOT / "examples" / name, *arguments],
        env=engine_environment(ENGINE_ARGS) | {"PYTHONPATH": paths} | environment,
        capture_output=True,
        text=True,
    )


@engine
@full
@pytest.mark.parametrize("is_same_model", [True, False])
def test_check_against_reference(is_same_model, tmp_path):
    folder = goldens.write_case("release", tmp_path / "model")
    (folder / "modeling_sensenova_loop.py").write_text(REMOTE_CODE)
    overrides = {} if is_same_model else {"loop_settings": {"eval_count": 1}}
    args = ("--engine-args", json.dumps(ENGINE_ARGS | {"hf_overrides": overrides}))
    process = run_example(
        "check_against_reference.py", folder, "--trust-remote-code", *args, HF_HOME=str(tmp_path)
    )
    distances = [float(value) for value in re.findall(r": distance ([\d.]+)", process.stdout)]
    assert [value <= 0.03 for value in distances] == [is_same_model] * 2, process.stderr[-4000:]
    assert process.returncode == (0 if is_same_model else 1)


@engine
@full
@hub
def test_loop_a_model():
    process = run_example("loop_a_model.py")
    assert "Paris" in process.stdout, process.stderr[-4000:]


@engine
@full
@hub
def test_offline_batch(tmp_path):
    questions, answers = tmp_path / "questions.txt", tmp_path / "answers.jsonl"
    lines = "What is the capital of France?\r\n\r\nWhat is the capital of Japan?\r\n"
    questions.write_bytes(lines.encode("utf-8-sig"))
    args = ("--max-tokens", "16", "--engine-args", json.dumps(ENGINE_ARGS))
    process = run_example("offline_batch.py", SMOLLM, questions, answers, *args)
    assert process.returncode == 0, process.stderr[-4000:]
    france, japan = map(json.loads, answers.read_text().splitlines())
    assert france["question"] == "What is the capital of France?"
    assert ("Paris" in france["answer"], "Tokyo" in japan["answer"]) == (True, True)


@engine
@full
@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-eval")
def test_score_plans(tmp_path):
    families.write_model("qwen3", tmp_path / "model")
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "A loop runs its layers again."}))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "text.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "Say: ",
        "doc_to_target": "text",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity"}],
    }
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    process = run_example(
        "score_plans.py",
        *(tmp_path / "model", "1", "3", "--passes", "1", "2", "--task", "own"),
        *("--include-path", tmp_path, "--engine-args", json.dumps(ENGINE_ARGS)),
        HF_HOME=str(tmp_path / "cache"),
        HF_HUB_OFFLINE="1",
    )
    assert process.returncode == 0, process.stderr[-4000:]
    (line,) = (line for line in process.stdout.splitlines() if line.startswith('{"stock"'))
    scores = json.loads(line)
    assert scores["stock"] == scores["x1"] != scores["x2"]


def test_call_tools():
    date = json.dumps({"year": 1969, "month": 7, "day": 20})
    call = {"id": "1", "type": "function", "function": {"name": "weekday", "arguments": date}}

    def server(request):
        if request.url.path.endswith("/models"):
            return httpx.Response(200, json={"data": [{"id": "model"}]})
        last = json.loads(request.content)["messages"][-1]
        reply = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [call]}
        return httpx.Response(200, json={"choices": [{"message": {"role": "assistant"} | reply}]})

    transport = httpx.Client(transport=httpx.MockTransport(server))
    client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=transport)
    assert runpy.run_path(ROOT / "examples/call_tools.py")["ask"](client, "When?") == "Sunday"
