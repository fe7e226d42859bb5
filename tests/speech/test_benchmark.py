import subprocess
import sys

import pytest

from benchmarks.speech_check import matches
from tests.support import ROOT


@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        (0.029, 0.001, True),
        (0.031, 0.001, False),
        (0.059, 0.04, True),
        (0.061, 0.04, False),
        (0.046, 0.063, True),
        (0.091, 0.5, False),
    ],
)
def test_the_check_allows_for_transformers_rounding_up_to_a_limit(ours, theirs, passes):
    assert matches({"logits": ours}, {"logits": theirs}) == passes


@pytest.mark.engine
@pytest.mark.full
def test_the_benchmark_runs_to_its_end():
    command = [sys.executable, "-m", "benchmarks.speech", "--small", "--rounds=1"]
    assert "| 2 at once |" in subprocess.check_output(command, cwd=ROOT, text=True)
