"""Full-size MiniCPM3 with its latent cache, beside stock vLLM: `python -m benchmarks.minicpm3`.

Weights are random. Each engine has 52 GiB of cache; on a card too small for both, they run in turn.
"""

import argparse

import torch

from benchmarks import engine
from benchmarks.configs import MINICPM3
from benchmarks.timing import copy_bytes_per_microsecond, describe_machine

CACHE_BYTES = 52 << 30
_ENGINE_BYTES = CACHE_BYTES + (12 << 30)
REQUESTS, TOKENS_IN, TOKENS_OUT = 32, 8000, 500
# label -> the call, whose answer is in milliseconds, and its rounds
WORKLOADS = {label: (call, 3) for label, call in engine.WORKLOADS.items()} | {
    f"{REQUESTS} requests, {TOKENS_IN} in, {TOKENS_OUT} out": (
        ("generate_ms", REQUESTS, TOKENS_IN, TOKENS_OUT),
        0,
    )
}


def start(with_plugin: bool) -> engine.RemoteEngine:
    options = {"kv_cache_memory_bytes": CACHE_BYTES, "max_model_len": 32768}
    return engine.RemoteEngine(MINICPM3, with_plugin, options)


def measure(engines: list[engine.RemoteEngine], profile: bool) -> dict[str, list[float]]:
    assert all(e.call("decode_error") < engine.DECODE_ERROR_LIMIT for e in engines)
    print(describe_machine())
    figures = {"Tokens in the cache": [e.call("cache_tokens") for e in engines]}
    print(figures, flush=True)
    for label, (call, rounds) in WORKLOADS.items():
        figures[label] = (
            engine.median_times(engines, call, rounds)
            if rounds
            else [e.call(*call) for e in engines]
        )
        print(label, figures[label], flush=True)
    floor = engines[0].call("bytes_read_per_token") / copy_bytes_per_microsecond() / 1000
    print(f"Reading the weights takes {floor:.2f} ms a step")
    for running in engines:
        if profile:
            engine.print_profiles(running)
        running.stop()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    profile = parser.parse_args().profile
    both_fit = torch.cuda.get_device_properties(0).total_memory > 2 * _ENGINE_BYTES
    turns = [(True, False)] if both_fit else [(True,), (False,)]
    results = [measure(list(map(start, turn)), profile) for turn in turns]
    print("| Workload, ms | Ours | Stock | Ratio |\n|---|---|---|---|")
    for label in results[0]:
        ours, stock = (figure for result in results for figure in result[label])
        ratio = stock / ours if label in WORKLOADS else ours / stock
        print(f"| {label} | {ours:.2f} | {stock:.2f} | {ratio:.3f}x |")


if __name__ == "__main__":
    main()
