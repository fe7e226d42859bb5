"""`vllm-loop sweep` against scoring each plan whole in transformers: `python -m benchmarks.sweep`.

Without a model, it writes one of Llama-3.1-8B's sizes with random weights, for a GPU.
"""

import argparse
import gc
import math
import os
import random
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.configs import SENSENOVA, llama
from benchmarks.timing import describe_machine
from tests.support import HAS_GPU, ROOT
from tests.support.sensenova_checkpoint import write_processor
from vllm_loop_plugin.tools.progress import Progress
from vllm_loop_plugin.tools.sweep import pipeline
from vllm_loop_plugin.tools.sweep.repeats import all_repeats
from vllm_loop_plugin.tools.sweep.settings import EngineSettings

LLAMA_8B = llama(32) | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_8B["tie_word_embeddings"] = False
DEVICE = "cuda" if HAS_GPU else "cpu"


class Stopwatch(Progress):
    """Times the scoring alone. It begins when the engine has started."""

    def task(self, description, steps):
        self.began = time.perf_counter()
        return lambda: setattr(self, "ended", time.perf_counter())


def write_random_model(folder: Path) -> None:
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_8B)).save_pretrained(folder)
    write_processor(SENSENOVA["vision_config"], folder)


@torch.inference_mode()
def score_whole(name: str, dtype: str, tokens: list[int], repeats: list) -> tuple[list, float]:
    """Each plan's perplexity in transformers, and the seconds that they took after loading."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False).to(DEVICE)
    stored, ids = list(model.model.layers), torch.tensor([tokens], device=DEVICE)
    model(ids, labels=ids, use_cache=False).loss.item()  # warms up
    began, perplexities = time.perf_counter(), []
    for start, end, _, _ in repeats:
        model.model.layers = torch.nn.ModuleList(stored[:end] + stored[start:])
        model.config.num_hidden_layers = len(model.model.layers)
        perplexities.append(math.exp(model(ids, labels=ids, use_cache=False).loss))
    return perplexities, time.perf_counter() - began


def run(args: argparse.Namespace) -> None:
    settings = EngineSettings(args.model, ["--dtype", args.dtype])
    text = (ROOT / "examples/prose.txt").read_text() * 4
    (window,) = pipeline.read_windows(settings, [text], args.tokens)
    repeats = all_repeats(slice(None), [2], [1], settings.num_layers)
    compared = random.Random(0).sample(repeats, args.compared or len(repeats))
    expected, baseline = score_whole(args.model, args.dtype, window.tokens, compared)
    gc.collect()
    torch.cuda.empty_cache()

    began, watch = time.perf_counter(), Stopwatch()
    report = pipeline.sweep(settings, [window], repeats, watch)
    got = {score.repeat: score.perplexity for score in report.scores}
    pairs = zip(compared, expected, strict=True)
    errors = sorted((abs(got[repeat] / right - 1), repeat, right) for repeat, right in pairs)
    (median, *_), (error, worst, its_perplexity) = errors[len(errors) // 2], errors[-1]
    seconds, baseline = watch.ended - watch.began, baseline * len(repeats) / len(compared)
    print(describe_machine() if HAS_GPU else f"{torch.get_num_threads()} CPU threads")
    print(f"{len(repeats)} plans, {len(window.tokens)} tokens, {args.dtype}")
    print(f"Perplexities: {min(expected):.2f} to {max(expected):.2f}")
    print(f"Apart: median {median:.4%}, most {error:.4%} ({worst}: {its_perplexity:.2f})")
    print(f"Sweep: {seconds:.1f} s, after a start of {watch.began - began:.1f} s")
    print(f"transformers: {baseline:.1f} s, from {len(compared)} plans: {baseline / seconds:.2f}x")
    # In 16 bits, rounding can tip a plan that nearly breaks the model, here as in a served one.
    assert (error if args.dtype == "float32" else median) < 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a Llama; by default one with random weights")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--compared", type=int, help="run only so many plans in transformers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLLM_CACHE_ROOT"] = folder  # or an earlier run's scores would be reused
        if args.model is None:
            write_random_model(Path(folder, "model"))
            args.model = f"{folder}/model"
        run(args)


if __name__ == "__main__":
    main()
