"""`vllm bench serve` at 32 streams, on SenseNova-Loop in NVFP4 and on its unrolled twin.

    python -m benchmarks.streams

Weights are random. Both servers start together, and then take turns on the GPU.
"""

import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.configs import PAIRS, Config
from benchmarks.default_start import FLAGS
from benchmarks.timing import describe_machine
from tests.support.sensenova_checkpoint import write_processor
from tests.support.server import Server, serve

SERVER = {
    "language_model_only": True,
    "max_model_len": 4096,
    "max_num_seqs": 32,
    "kv_cache_memory_bytes": 12 << 30,
    "gpu_memory_utilization": 0.05,
}
LOAD = ["--random-input-len=1024", "--random-output-len=256", "--ignore-eos", "--temperature=0"]
LOAD += ["--max-concurrency=32", "--num-prompts=96", "--num-warmups=32"]
FIGURES = ("median_ttft_ms", "median_tpot_ms", "output_throughput")


def start(stack: contextlib.ExitStack, config: Config, plugins: str) -> Server:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "config.json").write_text(json.dumps(config))
    write_processor(config["vision_config"], folder)
    backend = {} if importlib.util.find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}
    flags = FLAGS | SERVER | backend
    return stack.enter_context(serve(folder, {"VLLM_PLUGINS": plugins}, **flags))


def bench(server: Server) -> list[float]:
    result = Path(server.model, "result.json")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", *LOAD]
    command += [f"--model={server.model}", f"--port={server.client.base_url.port}"]
    subprocess.run([*command, "--save-result", f"--result-filename={result}"], check=True)
    figures = json.loads(result.read_text())
    assert not figures["failed"], figures
    return [figures[name] for name in FIGURES]


def main() -> None:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = list(pool.map(start, [stack] * 2, PAIRS["nvfp4"], ("vllm_loop_plugin", "")))
        rows = [bench(server) for server in servers]
    print(describe_machine(), "\n| |", " | ".join(FIGURES), "|")
    for name, row in zip(("Ours", "Twin"), rows, strict=True):
        print(f"| {name} |", " | ".join(f"{figure:.1f}" for figure in row), "|")


if __name__ == "__main__":
    main()
