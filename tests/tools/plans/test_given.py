"""The forms of `--plan`, and their limits."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import families, family_goldens, goldens
from tests.support.quantize import read_config
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.plans.given import read_plan

LLAMA = {"model_type": "llama", "num_hidden_layers": 30}
SLICES = {"slices": [[0, 18], [12, 18, 0.5], [18, 30]]}
RANGE = {"start": 12, "end": 18, "eval_count": 2}
YAML = "# Modèle\nloop_settings:\n  slices: [[0, 18], [12, 18, 0.5], [18, 30]]\n"
_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(20)
)


def settings(plan, config=LLAMA):
    return read_plan(str(plan)).loop_settings(config)


@pytest.mark.parametrize(
    "text", ["0:18,12:18@0.5,18:30", " 0 : 18, 12:18 @ .5, 18:30,\n", json.dumps(SLICES)]
)
def test_a_plan_on_the_command_line(text):
    assert settings(text) == SLICES


@given(st.lists(st.tuples(st.integers(0, 14), st.integers(15, 30), st.floats(0, 10)), min_size=1))
def test_the_short_form_reads_back(slices):
    plan = Plan.parse({"slices": slices[:30]}, 30)
    assert Plan.parse(settings(plan.short_form), 30) == plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", json.dumps(LLAMA | {"loop_settings": SLICES}, indent="\t")),
        ("0:18.json", json.dumps(SLICES)),
        ("plan", json.dumps({"loop_settings": SLICES}, indent="\t")),
        ("plan.yml", f"---\n{YAML}---\n"),
    ],
)
def test_a_file(name, text, encoding, tmp_path):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert settings(tmp_path / name) == SLICES


def test_a_model_card(tmp_path):
    card = f"---\ntags: [merge]\n---\n```bash\nls\n```\nMade with:\n```yaml\n{YAML}```\n"
    (tmp_path / "README.md").write_text(card, newline="\r\n")
    assert settings(tmp_path / "README.md") == SLICES


def test_a_range_takes_nothing_from_a_stored_plan():
    stored = LLAMA | {"loop_settings": {"start": 1, "end": 3, "eval_count": 4, "scale": 0.5}}
    assert settings(json.dumps(RANGE), stored) == RANGE | {"scale": 1}
    with pytest.raises(ValueError, match="start is missing"):
        settings('{"eval_count": 3}', stored)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'' is not START:END"),
        ("0-17,12-29", "'0-17' is not START:END"),
        ("0:18,12:18@0,5", "'5' is not START:END"),
        ("0:18@nan", "is not START:END"),
        ("18:12", "18:12 holds no layers"),
        ("0:18@11", "a scale of 11.0"),
        ("0:18@-1", "a scale of -1.0"),
        ("0:999999999", "at most 1024 visits"),
        (",".join(["0:1"] * 1025), "at most 1024 visits"),
        (json.dumps(RANGE | {"eval_count": 10**9}), "at most 1024 visits"),
        ("{'start': 1}", "is not JSON"),
        ('{"loop_settings": null}', "loop_settings is None"),
        ("merge.yml", "--plan merge.yml: there is no such file"),
        ("2-passes.yml", "there is no such file"),
        (".", "Is a directory"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_plan_needs_no_model_to_be_refused(text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read_plan(text)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(LLAMA), "holds no plan"),
        ("a.json", '{"start": 1,}', "is not JSON"),
        ("a.json", "[" * 500_000, "is not JSON"),
        ("a.yml", "", "it is empty"),
        ("a.md", f"```\n{YAML}```\n" * 2, "2 of its code blocks"),
        ("a.yml", f"{YAML}---\n{YAML}", "2 YAML documents"),
        ("a.yml", "a: 1\n\tb: 2", "line 2"),
        ("a.yml", "a: !!python/name:os.getcwd", "is not YAML"),
        ("a.yml", YAML.encode("latin-1"), "Save it as UTF-8"),
        ("a.yml", YAML + "#" * 2**20, "over 1 MiB"),
        ("a.yml", "[" * 500_000, "nest"),  # libyaml may have a limit of its own
        ("a.yml", "[" * 40, "nested over 32 deep"),
        ("a.yml", _BOMB, "over 100,000 values"),
    ],
    ids=lambda text: str(text[:24]),
)
def test_a_bad_file_is_refused(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=re.escape(cause)):
        read_plan(str(tmp_path / name))


def test_reading_imports_nothing_heavy():
    code = "import sys; from vllm_loop_plugin.tools.plans.given import read_plan; read_plan('0:2')"
    code += "; print({'torch', 'vllm', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "nemotron_h"])
def test_a_plan_must_lie_in_the_model(family):
    config = {"model_type": family} | families.MODELS[family][1]
    assert settings("0:6", config) == {"slices": [[0, 6]]}
    with pytest.raises(ValueError, match=r"--plan 0:7: .* end <= 6"):
        settings("0:7", config)


@pytest.mark.parametrize("name", ["ouro", "nanbeige", "huginn", "release"])
def test_a_model_with_its_own_loop_takes_no_plan(name, tmp_path):
    (goldens if name == "release" else family_goldens).write_case(name, tmp_path)
    with pytest.raises(ValueError, match="has a loop of its own"):
        settings("0:2,0:2", read_config(tmp_path))


def test_a_config_that_counts_its_layers_by_a_list(tmp_path):
    families.write_model("nemotron_h", tmp_path)
    assert read_plan("0:6,3:6").loop_settings(read_config(tmp_path)) == {"slices": [[0, 6], [3, 6]]}
