"""Full-size looped models beside their copied-out twins on stock vLLM.

    python -m benchmarks.engine [PAIR ...] [--profile]

Weights are random. All engines start together and then take turns on the GPU.
"""

import argparse
import multiprocessing
import statistics
import sys
from typing import Any

from benchmarks import worker
from benchmarks.configs import OUR_FLAGS, PAIRS, Config
from benchmarks.timing import copy_bytes_per_microsecond, describe_machine

WORKLOADS = {
    "decode, batch 1": ("decode_ms", 1),
    "decode, batch 8": ("decode_ms", 8),
    "decode, batch 64": ("decode_ms", 64),
    f"prefill, {worker.PREFILL_TOKENS} tokens": ("prefill_ms",),
}
ONE_REQUEST = {"max_num_seqs": 1, "kv_cache_memory_bytes": 7 << 28}
# BF16 noise over 56 layers stays below this; a wrong cache or kernel is several times it.
DECODE_ERROR_LIMIT = 0.1


class RemoteEngine:
    def __init__(self, config: Config, with_plugin: bool, options: Config | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=worker.serve, args=(config, with_plugin, options or {}, theirs), daemon=True
        )
        self._process.start()
        theirs.close()

    def call(self, method: str, *arguments: Any) -> Any:
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def print_profiles(engine: RemoteEngine) -> None:
    for call in [("profile_steps", 1), ("profile_steps", 64), ("profile_prefill",)]:
        print(*call, "\n", engine.call(*call))


def median_times(
    engines: list[RemoteEngine], call: tuple[Any, ...], rounds: int = 3
) -> list[float]:
    """The engines take turns. A first round warms them up."""
    times = [[engine.call(*call) for engine in engines] for _ in range(1 + rounds)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def compare(name: str, engines: list[RemoteEngine], rounds: int, workloads: dict[str, Any]) -> None:
    for label, call in workloads.items():
        ours, twin = median_times(engines, call, rounds)
        print(f"| {name} | {label} | {ours:.2f} | {twin:.2f} | {twin / ours:.3f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", help=f"of {', '.join(PAIRS)}; sensenova by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    parser.add_argument("--single", action="store_true", help="only batch 1, in less memory")
    args = parser.parse_args()
    options = ONE_REQUEST if args.single else {}
    workloads = dict(list(WORKLOADS.items())[:1]) if args.single else WORKLOADS
    pairs = {
        name: [
            RemoteEngine(PAIRS[name][0], True, OUR_FLAGS.get(name, {}) | options),
            RemoteEngine(PAIRS[name][1], False, options),
        ]
        for name in args.pairs or ["sensenova"]
    }
    errors = {name: [e.call("decode_error") for e in engines] for name, engines in pairs.items()}
    print(describe_machine())
    print("| Model | Workload | Ours, ms | Twin, ms | Speed |\n|---|---|---|---|---|")
    for name, engines in pairs.items():
        if errors[name][0] < DECODE_ERROR_LIMIT:
            compare(name, engines, args.rounds, workloads)

    bandwidth = copy_bytes_per_microsecond()
    for name, engines in pairs.items():
        floor = engines[0].call("bytes_read_per_token") / bandwidth / 1000
        print(f"{name}: reading the weights takes {floor:.2f} ms a step;", end=" ")
        print("decode is {:.3f} (ours) and {:.3f} (twin) from prefill".format(*errors[name]))
        for engine in engines if args.profile else ():
            print_profiles(engine)
    if not all(error < DECODE_ERROR_LIMIT for error, _ in errors.values()):
        sys.exit("Our output is wrong for a model, so it was not timed.")


if __name__ == "__main__":
    main()
