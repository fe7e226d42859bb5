import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.engine
@pytest.mark.full
def test_the_benchmark_runs_to_its_end():
    command = [sys.executable, "-m", "benchmarks.speech", "--small", "--rounds=1"]
    assert "| 2 at once |" in subprocess.check_output(command, cwd=ROOT, text=True)
