"""What a draft costs and gains at full size, at batch 1.

    python -m benchmarks.drafts [MODEL ...]

Weights are random and say nothing of acceptance, so vLLM's synthetic acceptance stands in.
"""

import argparse

from benchmarks.configs import PAIRS, Config
from benchmarks.engine import DECODE_ERROR_LIMIT, ONE_REQUEST, RemoteEngine, median_times
from benchmarks.timing import describe_machine


def synthetic(method: str, rates: list[float]) -> Config:
    return {
        "method": method,
        "num_speculative_tokens": len(rates),
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": rates,
    }


DRAFTS = {
    "plain": None,
    "verify": synthetic("ngram", [1.0] * 5),  # this draft costs next to nothing
    "mtp": synthetic("mtp", [0.7]),
}


def start(model: str) -> list[RemoteEngine]:
    options = ONE_REQUEST | {"disable_log_stats": False}
    return [
        RemoteEngine(PAIRS[model][0], True, options | {"speculative_config": draft})
        for draft in DRAFTS.values()
    ]


def compare(model: str, engines: list[RemoteEngine]) -> None:
    assert all(engine.call("decode_error") < DECODE_ERROR_LIMIT for engine in engines)
    plain, verify, mtp = engines
    one, six = median_times([plain, verify], ("decode_ms", 1, 360))
    assert verify.call("tokens_per_draft") > 5.9
    print(f"| {model} | A step that verifies 6 tokens | {6 * six:.2f} | {one:.2f} |", end=" ")
    print(f"{6 * six / one:.3f}x the time |")
    one, drafted = median_times([plain, mtp], ("decode_ms", 1, 400))
    label = f"A token with MTP, {mtp.call('tokens_per_draft') - 1:.0%} accepted"
    print(f"| {model} | {label} | {drafted:.2f} | {one:.2f} | {one / drafted:.3f}x the speed |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="of sensenova, nvfp4, awq; the first by default")
    engines = {model: start(model) for model in parser.parse_args().models or ["sensenova"]}
    for engine in (engine for group in engines.values() for engine in group):
        engine.call("decode_error")  # all have started before any is timed
    print(describe_machine())
    print("| Model | Workload | ms | A plain step, ms | Ratio |\n|---|---|---|---|---|")
    for model, group in engines.items():
        compare(model, group)


if __name__ == "__main__":
    main()
