"""What a request's depth and the loop's own draft give Ouro-1.4B, at full size.

    python -m benchmarks.depth [DRAFT_TOKENS ...] [--profile]

The baseline is the plugin's decoding at four passes, with no boundaries between them. Weights are
random and say nothing of acceptance, so vLLM's synthetic acceptance stands in.
"""

import argparse

from benchmarks.configs import OURO
from benchmarks.drafts import synthetic, tokens_per_step
from benchmarks.engine import DECODE_ERROR_LIMIT, RemoteEngine, median_times
from benchmarks.families import CASES, STEPS
from benchmarks.timing import copy_bytes_per_microsecond, describe_machine
from benchmarks.worker import DECODE_PROMPT_TOKENS

ACCEPTANCE = 0.9
# A batch size, and the depths that its requests take turns on.
DEPTHS = [
    (1, ()),
    (8, ()),
    (64, ()),
    (1, (1,)),
    (1, (2,)),
    (1, (3,)),
    (64, (2,)),
    (64, (1, 2, 3, 4)),
]
EIGHT_REQUESTS = {"max_num_seqs": 8, "kv_cache_memory_bytes": 4 << 30, "max_model_len": 1024}


def compare(
    label: str, engines: list[RemoteEngine], batch: int, rounds: int, tokens: float = 1
) -> None:
    plain, step = median_times(engines, ("step_ms", batch, DECODE_PROMPT_TOKENS, STEPS), rounds)
    cells = f"{plain:.2f} | {step:.2f} | {tokens:.2f} | {tokens * plain / step:.3f}x"
    print(f"| {label} | {batch} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draft_tokens", nargs="*", type=int, default=[4])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    args = parser.parse_args()
    bandwidth, options = copy_bytes_per_microsecond(), CASES["ouro"].options()
    plain = RemoteEngine(OURO, True, options | {"without_boundaries": True})
    ours = RemoteEngine(OURO, True, options)
    drafts = {n: EIGHT_REQUESTS | synthetic("loop", n, ACCEPTANCE) for n in args.draft_tokens}
    drafting = {n: RemoteEngine(OURO, True, each) for n, each in drafts.items()}
    errors = [engine.call("decode_error") for engine in (plain, ours, *drafting.values())]
    assert max(errors) < DECODE_ERROR_LIMIT, errors
    print(describe_machine())
    print("| Requests | Batch | Plain step, ms | Step, ms | Tokens a step | Speed |")
    print("|---|---|---|---|---|---|")
    for batch, depths in DEPTHS:
        ours.call("set_depths", *depths)
        label = f"loop_passes {', '.join(map(str, depths))}" if depths else "no depth"
        compare(label, [plain, ours], batch, args.rounds)
    for count, engine in drafting.items():
        engine.call("step_ms", 8, DECODE_PROMPT_TOKENS, STEPS)
        tokens = tokens_per_step(engine, drafts[count])
        for batch in (1, 8):
            compare(f"{count} draft tokens", [plain, engine], batch, args.rounds, tokens)
    floor = plain.call("bytes_read_per_token") / bandwidth / 1000
    print(f"Reading the weights of a plain step takes {floor:.2f} ms")
    for count, engine in drafting.items() if args.profile else ():
        for batch in (1, 8):
            print(f"{count} draft tokens, batch {batch}\n", engine.call("profile_steps", batch))


if __name__ == "__main__":
    main()
