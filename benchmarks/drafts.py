"""What each kind of draft costs SenseNova-Loop, at full size and batch 1.

    python -m benchmarks.drafts [DRAFT ...] [--model NAME] [--profile]

Weights are random and say nothing of acceptance, so vLLM's synthetic acceptance stands in.
"""

import argparse
import math

from benchmarks.configs import DFLASH2, PAIRS, Config
from benchmarks.engine import DECODE_ERROR_LIMIT, ONE_REQUEST, RemoteEngine, median_times
from benchmarks.timing import describe_machine
from tests.support.published import INT4_HEAD

ACCEPTANCE = 0.7  # of a draft token, if those before it were accepted


def synthetic(method: str, tokens: int, acceptance: float = ACCEPTANCE, **more: object) -> Config:
    """An engine's options."""
    draft = {
        "method": method,
        "num_speculative_tokens": tokens,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [acceptance ** (1 + n) for n in range(tokens)],
    }
    return {"speculative_config": draft | more, "disable_log_stats": False}


def tokens_per_step(engine: RemoteEngine, options: Config) -> float:
    """The expected number, which has no sampling noise. The engine's count must be near it."""
    if "speculative_config" not in options:
        return 1
    expected = 1 + sum(options["speculative_config"]["synthetic_acceptance_rates"])
    assert math.isclose(engine.call("tokens_per_draft"), expected, rel_tol=0.15)
    return expected


DRAFTS = {
    "none": {},
    "verify-6": synthetic("ngram", 5, acceptance=1),  # this draft costs next to nothing
    **{f"mtp-{n}": synthetic("mtp", n) for n in range(1, 6)},
    "mtp-3-bf16-head": synthetic("mtp", 3, draft_lm_head_quantization=None),
    "none-int4-head": INT4_HEAD,
    "dflash2-5": synthetic("dflash", 5, config=DFLASH2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafts", nargs="*", help=f"of {', '.join(DRAFTS)}; all by default")
    parser.add_argument("--model", default="nvfp4", choices=["sensenova", "nvfp4", "awq"])
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    args = parser.parse_args()
    engines = {
        name: RemoteEngine(PAIRS[args.model][0], True, ONE_REQUEST | DRAFTS[name])
        for name in args.drafts or DRAFTS
    }
    assert all(engine.call("decode_error") < DECODE_ERROR_LIMIT for engine in engines.values())
    steps = median_times(list(engines.values()), ("step_ms", 1))
    print(describe_machine())
    print("| Draft | A step, ms | Tokens a step | Tokens a second |\n|---|---|---|---|")
    for (name, engine), step in zip(engines.items(), steps, strict=True):
        tokens = tokens_per_step(engine, DRAFTS[name])
        print(f"| {name} | {step:.2f} | {tokens:.2f} | {1000 * tokens / step:.0f} |")
    for name, engine in engines.items() if args.profile else ():
        print(name, "\n", engine.call("profile_steps", 1))


if __name__ == "__main__":
    main()
