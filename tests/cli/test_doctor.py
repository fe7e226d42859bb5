"""`vllm-loop doctor`."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from vllm_loop_plugin import __version__
from vllm_loop_plugin.cli import app
from vllm_loop_plugin.kernels.runtime.self_check import Check, Measurement, Verdict
from vllm_loop_plugin.tools import doctor
from vllm_loop_plugin.tools.doctor import Finding

RIGHT = Finding(Check("NVFP4 linear", "Humming", list), Verdict([Measurement(8, 0.002, 10, 15)]))
WRONG = Finding(Check("Routers", "PyTorch", list), Verdict([], "at 1 tokens it is 0.5 from it"))
NOT_RUN = Finding(Check("AWQ linear", "vLLM's AWQ", list), None)


def run(findings, *flags, why_not=None):
    card = {"name": "RTX 4090", "compute_capability": 8.9, "sms": 128, "is_tuned": False}
    answers = {"why_no_checks": why_not, "describe_card": card, "examine": findings}
    with mock.patch.multiple(doctor, **{k: mock.Mock(return_value=v) for k, v in answers.items()}):
        return CliRunner().invoke(app, ["doctor", *flags])


def test_the_table():
    result = run([RIGHT])
    assert result.exit_code == 0
    assert "RTX 4090" in result.stdout
    assert "NVFP4 linear: right. Against Humming" in result.stdout
    assert result.stdout.split()[-7:] == ["8", "tokens", "10.0", "us", "15.0", "us", "1.50x"]


@pytest.mark.parametrize(("finding", "is_right"), [(WRONG, False), (NOT_RUN, None)])
def test_a_fault_is_reported_and_sets_the_exit_status(finding, is_right):
    table, as_json = run([RIGHT, finding]), run([RIGHT, finding], "--json")
    first, second = json.loads(as_json.stdout)["kernels"]
    assert table.exit_code == as_json.exit_code == 1
    assert (first["is_right"], first["measurements"][0]["speedup"]) == (True, 1.5)
    assert second["is_right"] is is_right
    assert f"{second['name']}: {second['fault']}" in table.stdout


def test_a_gpu_without_a_compiler_is_named_and_sets_the_exit_status():
    result = run([], "--json", why_not="NVRTC does not work here")
    assert (result.exit_code, json.loads(result.stdout)["card"]["name"]) == (1, "RTX 4090")


@pytest.mark.cpu
def test_without_a_gpu_it_prints_the_versions_and_says_why_no_more():
    table, as_json = (CliRunner().invoke(app, ["doctor", *flags]) for flags in ([], ["--json"]))
    report = json.loads(as_json.stdout)
    assert table.exit_code == as_json.exit_code == 0
    assert (report["versions"]["vllm-loop-plugin"], report["kernels"]) == (__version__, [])
    assert "No kernel was checked: there is no NVIDIA GPU" in table.stdout


@pytest.mark.gpu
@pytest.mark.smoke
@pytest.mark.engine
def test_every_kernel_is_right_on_this_gpu():
    command = [sys.executable, "-c", "from vllm_loop_plugin.cli import app; app()"]
    result = subprocess.run([*command, "doctor", "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["card"]["name"] == torch.cuda.get_device_name()
    names = {kernel["name"] for kernel in report["kernels"] if kernel["measurements"]}
    assert names >= {"NVFP4 linear", "MXFP4 experts", "AWQ linear", "DeltaNet decode", "Routers"}
