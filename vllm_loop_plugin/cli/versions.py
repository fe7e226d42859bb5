"""`vllm-loop --version`: prints versions for a bug report, without importing the packages."""

import platform
import subprocess
from importlib import metadata

import typer

from vllm_loop_plugin import __version__

_PACKAGES = ("vllm", "torch", "triton", "transformers", "compressed-tensors", "humming-kernels")
_GPU_FIELDS = "--query-gpu=name,memory.total,compute_cap,driver_version"


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> str:
    try:
        command = ["nvidia-smi", _GPU_FIELDS, "--format=csv,noheader"]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except FileNotFoundError:
        return "none (no nvidia-smi)"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown ({error})"
    return "; ".join((answer.stdout or answer.stderr).strip().splitlines())


def versions() -> dict[str, str]:
    found = {"vllm-loop-plugin": __version__} | {name: _version_of(name) for name in _PACKAGES}
    machine = {"python": platform.python_version(), "system": platform.platform(), "gpu": _gpus()}
    return found | machine


def print_table(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"{name:<20}{value}")


def print_versions(is_asked: bool) -> None:
    if is_asked:
        print_table(versions())
        raise typer.Exit
