import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, goldens
from tests.support.engine import SMALL_ENGINE, engine_environment

pytestmark = pytest.mark.engine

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


@pytest.mark.parametrize("is_same_model", [True, pytest.param(False, marks=pytest.mark.full)])
def test_check_against_reference(is_same_model, tmp_path):
    folder = goldens.write_case("release", tmp_path / "model")
    (folder / "modeling_sensenova_loop.py").write_text(REMOTE_CODE)
    overrides = {} if is_same_model else {"loop_settings": {"eval_count": 1}}
    args = SMALL_ENGINE | {"distributed_executor_backend": "uni", "hf_overrides": overrides}
    script = ROOT / "examples/check_against_reference.py"
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, script, folder, "--trust-remote-code", "--engine-args", json.dumps(args)],
        env=engine_environment(args) | {"PYTHONPATH": paths, "HF_HOME": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    distances = [float(value) for value in re.findall(r": distance ([\d.]+)", process.stdout)]
    assert [value <= 0.03 for value in distances] == [is_same_model] * 2, process.stderr[-4000:]
    assert process.returncode == (0 if is_same_model else 1)
