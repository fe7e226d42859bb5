"""SenseNova-Loop in NVFP4 at serving batches and in prefill, beside its unrolled twin.

    python -m benchmarks.batches [--replayssm]

Weights are random. All engines start together and then take turns on the GPU. They need 135 GB of
its memory, or 50 GB with --replayssm.
"""

import argparse

from benchmarks.configs import FP8_PRODUCTS, PAIRS, STOCK_FP8, Config
from benchmarks.engine import DECODE_ERROR_LIMIT, ONE_REQUEST, RemoteEngine, compare, median_times
from benchmarks.timing import describe_machine

PLAIN = {"max_num_seqs": 256, "kv_cache_memory_bytes": 32 << 30}
REPLAYSSM = {"use_replayssm": True, "kv_cache_memory_bytes": 10 << 30}


def start(ours: Config, twin: Config) -> list[RemoteEngine]:
    looped, unrolled = PAIRS["nvfp4"]
    return [RemoteEngine(looped, True, ours), RemoteEngine(unrolled, False, twin)]


def compare_decode(engines: list[RemoteEngine], batches: tuple[int, ...], rounds: int) -> None:
    error, _ = (engine.call("decode_error") for engine in engines)
    assert error < DECODE_ERROR_LIMIT, error
    print(describe_machine())
    print("| Model | Workload | Ours, ms | Twin, ms | Speed |\n|---|---|---|---|---|")
    compare("nvfp4", engines, rounds, {f"decode, batch {n}": ("step_ms", n) for n in batches})
    for batch in batches[-2:]:
        print(f"batch {batch}\n", engines[0].call("profile_steps", batch))


def compare_prefill(engines: dict[str, RemoteEngine], rounds: int) -> None:
    times = median_times(list(engines.values()), ("prefill_ms",), rounds)
    default = times[list(engines).index("twin")]
    for name, time in zip(engines, times, strict=True):
        print(f"| {name} | prefill | {time:.1f} | {default:.1f} | {default / time:.3f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replayssm", action="store_true", help="on both sides; decode only")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.replayssm:
        compare_decode(start(REPLAYSSM, REPLAYSSM), (32, 64), args.rounds)
        return
    plain, fp8 = start(PLAIN, PLAIN), start(ONE_REQUEST | FP8_PRODUCTS, ONE_REQUEST | STOCK_FP8)
    engines = dict(zip(("ours", "twin", "ours, FP8", "twin, FP8"), plain + fp8, strict=True))
    for engine in engines.values():  # none may still be starting while another is timed
        engine.call("start_seconds")
    compare_decode(plain, (32, 64, 256), args.rounds)
    compare_prefill(engines, args.rounds)
    print("prefill in FP8\n", engines["ours, FP8"].call("profile_prefill"))


if __name__ == "__main__":
    main()
