"""What can be checked of a vLLM that cannot start an engine, as its CUDA wheel without a GPU."""

import importlib
import pkgutil
import subprocess
import sys

import vllm_loop_plugin

REGISTER = """
import vllm, vllm_loop_plugin
vllm_loop_plugin._register()
ours = [name for name in vllm.ModelRegistry.get_supported_archs() if name.startswith("Looped")]
print(len(ours))
"""


def test_every_module_imports():
    found = pkgutil.walk_packages(vllm_loop_plugin.__path__, "vllm_loop_plugin.", onerror=print)
    assert len([importlib.import_module(module.name) for module in found]) > 100


def test_registration_meets_no_error():
    process = subprocess.run([sys.executable, "-c", REGISTER], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout.split()[-1]) > 1
