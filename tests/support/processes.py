"""Runs a function in a process of its own, and returns its result and its log."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from tests.support import ROOT

TIMEOUT = 1200
# Importing takes most of a small engine's start. None of these loads a plugin.
_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu_model_runner",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.qwen3_5",
    "vllm.model_executor.models.transformers",
]


def in_own_process(function, arguments, environment, may_fork=False):
    """A failure raises the log.

    With `may_fork`, the process is a fork of one that has imported vLLM under the first such call's
    environment. So pass it only with the default environment of a CPU engine.
    """
    with tempfile.TemporaryDirectory() as folder:
        job, log = Path(folder, "job"), Path(folder, "log")
        job.write_bytes(pickle.dumps((function, arguments)))
        has_failed = (_fork if may_fork else _spawn)(job, log, environment)
        if has_failed:
            raise RuntimeError(log.read_text()[-8000:])
        return pickle.loads(job.read_bytes()), log.read_text()


def _spawn(job, log, environment):
    command = [sys.executable, "-m", __name__, job]
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": file}
        return subprocess.call(command, cwd=ROOT, env=environment, timeout=TIMEOUT, **streams)


def _fork(job, log, environment):
    forkserver.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, environment, clear=True):
        forkserver.ensure_running()
    process = multiprocessing.get_context("forkserver").Process(target=_run_logged, args=(job, log))
    process.start()
    process.join(TIMEOUT)
    process.kill()
    return process.exitcode != 0


def _run_logged(job, log):
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    _run(job)


def _run(job):
    """Replaces the pickled job by its result."""
    inspect_classes_in_process()
    function, arguments = pickle.loads(job.read_bytes())
    job.write_bytes(pickle.dumps(function(*arguments)))


def inspect_classes_in_process():
    """vLLM would import itself anew for each model class. Tests of `vllm serve` still do that."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
