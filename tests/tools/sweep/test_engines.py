"""Sweeps in a real engine, against transformers with the layers copied out."""

import json
import math
import shlex
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

from tests.support import HAS_GPU, ROOT, families, oracle
from tests.support import quantize as q
from tests.support.engine import SMALL_ENGINE, TWO_RANKS, engine_environment, run_engine
from tests.support.processes import in_own_process
from tests.support.requests import Request
from vllm_loop_plugin.cli import app

pytestmark = pytest.mark.engine
full, smoke = pytest.mark.full, pytest.mark.smoke
TEXT = (ROOT / "examples/prose.txt").read_text()[:200].strip()
BF16_LIMIT = 0.005  # of a perplexity
# The runner sorts prompts by length, and two of these have the same tokens.
RECORDS = [(TEXT[:70], TEXT[70:150]), ("a", "b"), (TEXT[:9], TEXT[9:60]), ("a", "b"), (TEXT, "Yes")]
SHARED = ("kv_cache_memory_bytes", "gpu_memory_utilization", "gdn_prefill_backend")
MARKS = dict.fromkeys(("qwen3_5_text", "qwen3_moe"), smoke)
MARKS |= dict.fromkeys(("llama", "gemma3", "minicpm3"), (smoke, full))
CHANGES = {
    "qwen2": {"layer_types": None, "use_sliding_window": False},  # 0.32's has one window for all
    # Or their layers would hardly move a perplexity.
    "cohere2": {"logit_scale": 1.0},
    "minicpm3": {"tie_word_embeddings": False, "dim_model_base": 320, "scale_emb": 1},
}


def _invoke(words, stop_after):
    """Also returns how many MLPs ran. `stop_after` presses Ctrl-C after so many scores."""
    from vllm_loop_plugin.tools.sweep.journal import Journal

    add, added, calls = Journal.add, [], []

    def add_or_stop(*args):
        if len(added) == stop_after:
            raise KeyboardInterrupt
        added.append(add(*args))

    def count(module, *_):
        calls.extend([1] * (bool(added) and type(module).__name__.endswith("MLP")))

    torch.nn.modules.module.register_module_forward_pre_hook(count)
    with mock.patch.object(Journal, "add", add_or_stop):
        result = CliRunner().invoke(app, words, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr, len(calls)


def sweep(model, text, *flags, stop_after=None, environment=None, **engine_args):
    engine_args |= {key: SMALL_ENGINE[key] for key in SHARED if key in SMALL_ENGINE}
    words = ["sweep", str(model), "--text", str(text), "--json", *flags]
    for key, value in engine_args.items():
        words += [f"--{key.replace('_', '-')}", *[str(value)] * (value is not True)]
    variables = engine_environment({"enforce_eager": True}) | (environment or {})
    may_fork = not HAS_GPU and "tensor_parallel_size" not in engine_args
    cache = str(model.parent / "cache")
    return in_own_process(_with_journals_in, (cache, words, stop_after), variables, may_fork)[0]


def _with_journals_in(cache, *args):
    with mock.patch("vllm_loop_plugin.tools.sweep.journal.envs", VLLM_CACHE_ROOT=cache):
        return _invoke(*args)


@torch.no_grad()
def perplexity(model, sequences):
    """Each sequence is its tokens, and the first position that is scored."""
    losses = []
    for tokens, first in sequences:
        log_probs = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        losses += [-log_probs[place - 1, tokens[place]] for place in range(first, len(tokens))]
    return math.exp(sum(losses) / len(losses))


def assert_right(output, model, sequences, limit):
    status, stdout, stderr, _ = output
    assert status == 0, stderr
    report = json.loads(stdout)
    assert report["baseline"] == pytest.approx(perplexity(model, sequences), rel=limit)
    got = [plan["perplexity"] for plan in report["plans"]]
    twins = (oracle.copy_out(model, plan["loop_settings"]) for plan in report["plans"])
    assert got == pytest.approx([perplexity(twin, sequences) for twin in twins], rel=limit)
    assert got == sorted(got)
    assert got[-1] > got[0] * (1 + 3 * limit)
    return report


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT + "\n")
    return tmp_path / "text.txt"


def one_sequence(folder):
    return [(AutoTokenizer.from_pretrained(folder).encode(TEXT), 1)]


@pytest.mark.cpu
def test_an_interrupted_sweep_in_fp32_and_its_serve_command(folder, text):
    model, sequences = families.write_model("llama", folder), one_sequence(folder)
    flags = "--dtype", "float32", "--passes", "2", "3", "--scales", "1,0.5"
    status, stdout, stderr, _ = sweep(folder, text, *flags, stop_after=5)
    assert (status, stdout) == (130, "")
    assert "Run the same command" in stderr

    output = sweep(folder, text, *flags)
    report = assert_right(output, model, sequences, 1e-4)
    ranges = [(start, end) for end in range(7) for start in range(end)]
    tried = [tuple(plan["loop_settings"].values()) for plan in report["plans"]]
    assert sorted(tried) == sorted((*r, p, s) for r in ranges for p in (2, 3) for s in (1, 0.5))
    assert "left 5 of the 85 scores" in output[2]
    # A plan runs one more pass and the layers after it. The first of this run is not counted.
    assert output[3] == 4 * sum(6 - start for start, _ in ranges[1:]) - 6 + 4

    *_, stdout, stderr, calls = sweep(folder, text, *flags)
    assert (json.loads(stdout), calls, "Starting vLLM" in stderr) == (report, 0, False)

    overrides = json.loads(shlex.split(report["commands"]["serve"])[-1])
    (best,) = (p for p in report["plans"] if p["loop_settings"] == overrides["loop_settings"])
    ((tokens, _),) = sequences
    run = run_engine(folder, [Request(tokens)], hf_overrides=overrides, dtype="float32")
    served = run.answers[0][0][range(len(tokens) - 1), tokens[1:]]
    assert best["perplexity"] == pytest.approx(math.exp(-served.mean()), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "args"),
    [
        *(pytest.param(name, {}, marks=MARKS.get(name, full), id=name) for name in families.MODELS),
        pytest.param("olmo3", {"model_impl": "transformers"}, id="backend"),
        pytest.param("qwen3", TWO_RANKS, marks=[full, smoke], id="two-ranks"),
    ],
)
def test_completions_in_several_batches(family, args, folder, tmp_path):
    model = families.write_model(family, folder, **CHANGES.get(family, {}))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{m.content}}]{% endfor %}"
    )
    lines = (json.dumps({"prompt": prompt, "completion": reply}) for prompt, reply in RECORDS)
    (text := tmp_path / "task.jsonl").write_text("\n".join(lines))
    encode = AutoTokenizer.from_pretrained(folder).encode
    sequences = [(encode(f"[{p}][{reply}"), len(encode(f"[{p}]["))) for p, reply in RECORDS]
    flags = "--layers", "1:4", "--scales", "1,0.25", "--max-num-seqs", "4"
    assert_right(sweep(folder, text, *flags, **args), model, sequences, BF16_LIMIT)


@smoke
def test_a_4_bit_checkpoint(folder, text):
    twin = families.write_model("llama", folder)
    rules, config = {"_proj": q.nvfp4("modelopt")}, q.modelopt_config()
    twin.load_state_dict(q.quantize_folder(folder, rules, config), strict=False)
    output = sweep(folder, text, "--layers", "3:", "--scales", "1,0.25")
    assert_right(output, twin, one_sequence(folder), BF16_LIMIT)


@pytest.mark.parametrize(
    ("family", "changes", "flags", "cause"),
    [
        ("opt", {"do_layer_norm_before": False}, ["--scales", "0.5"], "cannot be scaled"),
        pytest.param(
            "deepseek_v3",
            {},
            ["--dtype", "float16"],
            "layer 0 must run",
            marks=[full, pytest.mark.cpu],
        ),
    ],
)
def test_plans_that_could_not_be_served_are_refused(family, changes, flags, cause, folder, text):
    families.write_model(family, folder, **changes)
    status, stdout, stderr, _ = sweep(folder, text, *flags)
    assert (status, stdout) == (1, "")
    assert cause in stderr.splitlines()[-1]
