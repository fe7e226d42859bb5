"""`inspect` on the official wheel, in a process that has no GPU and no mock of one."""

import json
import subprocess
import sys

from tests.contracts.models import CHECKPOINTS

_INSPECT_ALL = """
import sys
from vllm_loop_plugin.cli import app
for folder in sys.argv[1:]:
    app(["inspect", folder, "--json", "--gpu-memory", "80"], standalone_mode=False)
    print("\\0")
"""


def test_every_checkpoint_is_built_and_checked(folder_of):
    command = [sys.executable, "-c", _INSPECT_ALL, *map(folder_of, CHECKPOINTS)]
    outputs = subprocess.check_output(command, text=True).split("\0")[:-1]
    for name, report in zip(CHECKPOINTS, map(json.loads, outputs), strict=True):
        assert (report["problems"], report["warnings"]) == ([], []), name
        assert report["requests_that_fit"] > 0, name
