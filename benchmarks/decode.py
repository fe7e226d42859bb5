"""SenseNova-Loop's decode step beside its unrolled twin on stock vLLM, and beside its floor.

    python -m benchmarks.decode [MODEL ...]

Weights are random. All engines start together and then take turns on the GPU. With all models
they need 125 GB of its memory.
"""

import argparse

from benchmarks.configs import PAIRS, Config
from benchmarks.drafts import synthetic, tokens_per_step
from benchmarks.engine import DECODE_ERROR_LIMIT, RemoteEngine, median_times
from benchmarks.timing import copy_bytes_per_microsecond, describe_machine
from benchmarks.worker import DECODE_PROMPT_TOKENS

SHORT, LONG = DECODE_PROMPT_TOKENS, 32_000
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 1 << 30}
ROOMY = SMALL | {"max_model_len": LONG + 256, "kv_cache_memory_bytes": 9 << 28}
MTP = SMALL | {"max_num_seqs": 1} | synthetic("mtp", 3, draft_lm_head_quantization="nvfp4")
# name -> the pair of models, the engines' options, and each workload's batch and prompt
MODELS: dict[str, tuple[str, Config, list[tuple[int, int]]]] = {
    "nvfp4": ("nvfp4", ROOMY, [(1, SHORT), (8, SHORT), (1, LONG)]),
    "bf16": ("sensenova", SMALL | {"kv_cache_memory_bytes": 5 << 28}, [(1, SHORT), (8, SHORT)]),
    "awq": ("awq", SMALL | {"kv_cache_memory_bytes": 5 << 28}, [(1, SHORT), (8, SHORT)]),
    "mtp": ("nvfp4", MTP | {"kv_cache_memory_bytes": 5 << 28}, [(1, SHORT)]),
}


def start(name: str) -> list[RemoteEngine]:
    pair, options, _ = MODELS[name]
    return [RemoteEngine(PAIRS[pair][side], side == 0, options) for side in (0, 1)]


def compare(name: str, engines: list[RemoteEngine], rounds: int, bandwidth: float) -> None:
    _, options, workloads = MODELS[name]
    for batch, prompt in workloads:
        ours, twin = median_times(engines, ("step_ms", batch, prompt), rounds)
        floor = engines[0].call("bytes_moved_per_step", batch, prompt) / bandwidth / 1000
        tokens = batch * min(tokens_per_step(engine, options) for engine in engines)
        cells = f"{ours:.2f} | {twin:.2f} | {twin / ours:.2f}x | {floor:.2f} | {floor / ours:.0%}"
        print(f"| {name} | {batch} | {prompt} | {cells} | {1000 * tokens / ours:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pairs = {name: start(name) for name in args.models or MODELS}
    errors = {name: [e.call("decode_error") for e in engines] for name, engines in pairs.items()}
    assert all(ours < DECODE_ERROR_LIMIT for ours, _ in errors.values()), errors
    bandwidth = copy_bytes_per_microsecond()
    print(f"{describe_machine()}; {bandwidth / 1e6:.2f} TB/s")
    print("| Model | Batch | Prompt | Ours, ms | Twin, ms | Ratio | Floor, ms | Share | Tokens/s |")
    print("|---" * 9 + "|")
    for name, engines in pairs.items():
        compare(name, engines, args.rounds, bandwidth)
    for name, (ours, _) in pairs.items():
        print(name, "\n", ours.call("profile_steps", 1))


if __name__ == "__main__":
    main()
