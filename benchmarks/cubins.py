"""Compiles hundreds of SVDQuant's kernels on all cores.

The workers are forked from a fresh interpreter. A benchmark's own process has started CUDA, so it
cannot fork, and spawned workers would each import vLLM.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_loop_plugin.kernels.w4.svdquant.cuda_source import Program


def compile_in_processes(programs: list[Program]) -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "programs")
        file.write_bytes(pickle.dumps(programs))
        command = [sys.executable, "-m", "benchmarks.cubins", file]
        subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
        return pickle.loads(file.read_bytes())


def main(file: Path) -> None:
    """Replaces the programs in the file by their cubins."""
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        cubins = pool.map(Program.compile, pickle.loads(file.read_bytes()), chunksize=1)
    file.write_bytes(pickle.dumps(cubins))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
