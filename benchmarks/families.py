"""The published looped families beside a Llama with the same visits copied out, on stock vLLM.

    python -m benchmarks.families [FAMILY ...] [--profile]

Weights are random. All engines start together and then take turns on the GPU. With all families
they need 120 GB of its memory.
"""

import argparse
from typing import Any, NamedTuple

from benchmarks.configs import HUGINN, NANBEIGE, OURO, Config, llama_twin
from benchmarks.engine import DECODE_ERROR_LIMIT, RemoteEngine, compare
from benchmarks.timing import copy_bytes_per_microsecond, describe_machine
from benchmarks.worker import DECODE_PROMPT_TOKENS, PREFILL_TOKENS

STEPS = 30  # a request then takes three of vLLM's blocks of 64 tokens, or one in Huginn


class Case(NamedTuple):
    config: Config
    twin: Config
    stored_bytes: int  # two for each parameter of the published checkpoint
    cache_bytes: int
    prompt: int = DECODE_PROMPT_TOKENS
    prefill: int = PREFILL_TOKENS
    twin_options: Config = {}  # noqa: RUF012

    def options(self) -> Config:
        sizes = {"max_model_len": self.prefill + 1, "max_num_batched_tokens": self.prefill}
        return sizes | {"kv_cache_memory_bytes": self.cache_bytes}

    def workloads(self) -> dict[str, Any]:
        steps = {f"batch {n}": ("step_ms", n, self.prompt, STEPS) for n in (1, 8, 64)}
        return steps | {"prefill": ("generate_ms", 1, self.prefill, 1)}


CASES = {
    "ouro": Case(OURO, llama_twin(OURO, 96), 2 * 1_434_652_673, 37 << 28),
    "nanbeige": Case(NANBEIGE, llama_twin(NANBEIGE, 44), 2 * 4_169_800_704, 9 << 28),
    # A token takes 2.8 MB of cache. The twin's weights would take 104 GB, so its layers take turns
    # on four layers' memory, which is still far more than L2 holds.
    "huginn": Case(
        HUGINN, llama_twin(HUGINN, 132), 2 * 3_564_976_800, 45 << 28,
        prompt=16, prefill=4095, twin_options={"distinct_layers": 4},
    ),
}  # fmt: skip


def start(case: Case) -> list[RemoteEngine]:
    twin = RemoteEngine(case.twin, False, case.options() | case.twin_options)
    return [RemoteEngine(case.config, True, case.options()), twin]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    args = parser.parse_args()
    bandwidth = copy_bytes_per_microsecond()
    pairs = {name: start(CASES[name]) for name in args.families or CASES}
    if "huginn" in pairs:
        small = CASES["huginn"].options() | {"kv_cache_memory_bytes": 1 << 30}
        one_pass = RemoteEngine(HUGINN | {"mean_recurrence": 1}, True, small)
        times = (engine.call("start_seconds") for engine in (pairs["huginn"][0], one_pass))
        print("Huginn starts in {:.1f} s, and with one pass in {:.1f} s".format(*times), flush=True)
        one_pass.stop()
    errors = {name: [e.call("decode_error") for e in engines] for name, engines in pairs.items()}
    assert all(ours < DECODE_ERROR_LIMIT for ours, _ in errors.values()), errors
    print(describe_machine())
    print("| Model | Workload | Ours, ms | Twin, ms | Ratio |\n|---|---|---|---|---|")
    for name, engines in pairs.items():
        compare(name, engines, args.rounds, CASES[name].workloads())
    for name, (ours, _) in pairs.items():
        floor = ours.call("bytes_read_per_token") / bandwidth / 1000
        memory = ours.call("loaded_bytes") / CASES[name].stored_bytes
        print(f"{name}: reading the weights takes {floor:.2f} ms; loaded / stored: {memory:.4f}")
        if args.profile:
            print(ours.call("profile_steps", 1, CASES[name].prompt), flush=True)


if __name__ == "__main__":
    main()
