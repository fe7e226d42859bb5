"""What can be checked of the manual: its links, its messages and its commands."""

import ast
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from vllm import EngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support import ROOT, SMOLLM
from tests.support.server import serve
from vllm_loop_plugin import register
from vllm_loop_plugin.cli import app

PAGES = [ROOT / "README.md", *(ROOT / name for name in ("CONTRIBUTING.md", "CHANGELOG.md"))]
PAGES += sorted((ROOT / "docs").glob("*.md"))


def commands(program, pages=PAGES):
    blocks = (b for page in pages for b in re.findall(r"```bash\n(.*?)```", page.read_text(), re.S))
    lines = (line for block in blocks for line in block.replace("\\\n", "").splitlines())
    found = (re.match(rf"(?:\w+=\S+ )*{program} (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


def test_the_headline_ratios_are_those_of_the_chart_and_the_benchmarks():
    readme, chart, benchmarks = (
        (ROOT / name).read_text() for name in ("README.md", "docs/speed.svg", "docs/benchmarks.md")
    )
    ratios = re.findall(r"\| ([\d.]+x) \|$", readme, re.M)
    assert ratios == re.findall(r">([\d.]+x)</text>", chart) != []
    assert [ratio for ratio in ratios if ratio not in benchmarks] == []


def test_the_architecture_page_lists_every_patch():
    source = "".join(file.read_text() for file in (ROOT / "vllm_loop_plugin").rglob("*.py"))
    patched = re.findall(r'\bwrap\(.*, "(\w+)", ', source)
    table = (ROOT / "docs/architecture.md").read_text().partition("## Patches")[2]
    assert len(patched) > 10
    assert [name for name in patched if not re.search(rf"\b{name}`", table)] == []


def test_troubleshooting_quotes_the_sources_messages():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "vllm_loop_plugin").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(str(node.value) for node in nodes)
    own = (ROOT / "docs/troubleshooting.md").read_text().partition("## By vLLM's")[0]
    quoted = re.findall(r"^\| `(.*?)` \|", own, re.M)
    assert len(quoted) > 10
    assert [message for message in quoted if message not in strings] == []


def test_vllm_parses_every_serve_command():
    register()
    parser, found = make_arg_parser(FlexibleArgumentParser()), commands("vllm serve")
    assert len(found) > 8
    for words in found:
        json.dumps(parser.parse_args(words).hf_overrides)


def test_our_commands_take_the_flags_that_are_shown():
    group, found = typer.main.get_command(app), commands("vllm-loop")
    assert found
    of_vllm = EngineArgs.add_cli_args(FlexibleArgumentParser())._option_string_actions
    for name, *words in found:
        known = {flag for parameter in group.commands[name].params for flag in parameter.opts}
        known |= set(of_vllm if group.commands[name].ignore_unknown_options else ())
        assert {word for word in words if re.fullmatch(r"--?[a-z][\w-]*", word)} <= known


def readme_command(program, naming):
    (words,) = (words for words in commands(program, PAGES[:1]) if naming in words)
    return words


def assert_serves(model, *flags):
    """Returns the log."""
    with serve(model, flags=flags) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = server.client.chat.completions.create(
            model=model, messages=question, temperature=0, max_tokens=16
        )
        assert "Paris" in answer.choices[0].message.content
        return server.log()


@pytest.mark.engine
@pytest.mark.hub
@pytest.mark.full
def test_the_readmes_command_that_loops():
    assert "Loop plan: " in assert_serves(*readme_command("vllm serve", SMOLLM))


@pytest.mark.engine
@pytest.mark.hub
@pytest.mark.full
@pytest.mark.parametrize("command", ["quantize", "export"])
def test_the_readmes_commands_that_write_a_model(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = readme_command("vllm-loop", command)
    subprocess.run([Path(sys.executable).with_name("vllm-loop"), *words], check=True)
    assert_serves(*readme_command("vllm serve", words[2]))
