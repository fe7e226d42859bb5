"""Each way to install the plugin, outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.engine import engine_environment

pytestmark = [pytest.mark.engine, pytest.mark.hub, pytest.mark.full]


def run(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def uv(*arguments):
    run(sys.executable, "-m", "uv", *arguments, "--system-certs", "--python", sys.executable)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_is_whole_and_runs_the_demo(kind, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    run("git", "clone", ROOT, clone)
    files = run("git", "ls-files", "vllm_loop_plugin", cwd=clone).splitlines()
    source = f"git+{clone.as_uri()}"
    if kind != "git":
        uv("build", f"--{kind}", clone)
        (source,) = (clone / "dist").glob("vllm_loop_plugin-*")
    uv("pip", "install", "--no-deps", "--target", site, source)
    assert [name for name in files if not (site / name).is_file()] == []

    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = engine_environment({"enforce_eager": True}) | {"PYTHONPATH": paths}
    elsewhere = {"cwd": tmp_path, "env": environment}
    where = run(sys.executable, "-c", "import vllm_loop_plugin as p; print(p)", **elsewhere)
    assert str(site) in where
    question = ("--prompt", "What is the capital of France?", "--max-tokens", "16")
    assert "Paris" in run(site / "bin/vllm-loop", "demo", *question, **elsewhere)
