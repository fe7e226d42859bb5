"""Arguments of `run_engine` and `serve` for vLLM's V2 model runner, which a GPU has anyway.

On a CPU that runner needs Triton's CPU back end. Triton's interpreter stands in for it.
"""

import os
import sys
from pathlib import Path

import pytest
import vllm

from tests.support import HAS_GPU, ROOT


def _on_the_cpu(*first_paths):
    paths = *first_paths, ROOT / "tests/support/interpreter", os.environ.get("PYTHONPATH", ROOT)
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TRITON_INTERPRET": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "1",
    }


V2_ENVIRONMENT = {} if HAS_GPU else _on_the_cpu()


def newest_environment(folder):
    """For a CPU: the Python of the contract tests' vLLM, on the installed build's kernels."""
    if HAS_GPU:
        return {}
    site = next(Path(f"{sys.prefix}-cuda").glob("lib/*/site-packages"), None)
    if site is None:
        pytest.skip("needs the newest vLLM, which `make test-contracts` installs")
    (folder / "vllm").mkdir()
    python = (path for path in (site / "vllm").iterdir() if path.suffix != ".so")
    for path in (*python, *Path(vllm.__file__).parent.glob("*.so")):
        (folder / "vllm" / path.name).symlink_to(path)
    (folder / "meteorjson").symlink_to(site / "meteorjson")
    return _on_the_cpu(folder)
