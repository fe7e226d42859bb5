"""How many of its own draft tokens a trained model accepts: SmolLM2 with a scaled repeat.

    python -m benchmarks.acceptance [SCALE ...]

It counts and does not time, so it also runs on a CPU, after `make test-contracts`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from tests.support import SMOLLM
from tests.support.engine import metric, run_engine
from tests.support.v2_runner import newest_environment

REPEAT = {"start": 12, "end": 18, "eval_count": 2}
DRAFT = {"method": "loop", "num_speculative_tokens": 4, "draft_sample_method": "greedy"}
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Tell me a story about a lighthouse keeper.",
    "A train covers 120 km in 90 minutes. How fast is it? Explain.",
    "Give me a recipe for pancakes.",
    "Write an email that asks to move a meeting.",
    "What caused the First World War?",
    "Compare cats and dogs as pets.",
)
NEW_TOKENS = 64
COUNTERS = ("accepted_tokens", "draft_tokens", "drafts")


def count(llm: Any) -> list[float]:
    from vllm import SamplingParams

    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    llm.chat(chats, SamplingParams(temperature=0, max_tokens=NEW_TOKENS), use_tqdm=False)
    return [metric(llm, f"spec_decode_num_{name}") for name in COUNTERS]


def main() -> None:
    from benchmarks import acceptance  # the engine's process cannot import `__main__`

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scales", nargs="*", type=float, default=[1, 0.5, 0.2])
    scales = parser.parse_args().scales
    print("| Scale | Draft tokens | Accepted | Tokens a step |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        options = {"environment": newest_environment(Path(folder)), "max_num_seqs": len(QUESTIONS)}
        options |= {"speculative_config": DRAFT}
        for scale in scales:
            plan = {"loop_settings": REPEAT | {"scale": scale}}
            run = run_engine(SMOLLM, [], probe=acceptance.count, hf_overrides=plan, **options)
            accepted, drafted, steps = run.probed
            cells = f"{drafted:.0f} | {accepted / drafted:.0%} | {1 + accepted / steps:.2f}"
            print(f"| {scale} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
