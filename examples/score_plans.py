"""Check a range that `vllm-loop sweep` has found on a task of lm-eval, against upstream vLLM.

    pip install lm-eval
    python score_plans.py HuggingFaceTB/SmolLM2-135M-Instruct 12 18 --task arc_easy

One pass is the unchanged model, so its scores must equal upstream's, which are under "stock".
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def score(args: argparse.Namespace, loop: dict) -> dict[str, float]:
    import lm_eval
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        model="vllm",
        model_args={"pretrained": args.model} | loop | args.engine_args,
        tasks=[args.task],
        task_manager=TaskManager(include_path=args.include_path),
        batch_size="auto",
        limit=args.limit,
    )["results"][args.task]
    metrics = {name: value for name, value in results.items() if isinstance(value, float)}
    return {name.split(",")[0]: value for name, value in metrics.items() if "stderr" not in name}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("start", type=int, help="the first repeated layer, counted from 0")
    parser.add_argument("end", type=int, help="the layer after the last repeated one")
    parser.add_argument("--passes", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--scale", type=float, default=1, help="of the passes after the first")
    parser.add_argument("--task", default="arc_easy")
    parser.add_argument("--include-path", help="a folder with tasks of your own")
    parser.add_argument("--limit", type=int, help="the maximum number of examples")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for LLM()")
    args = parser.parse_args()

    runs: dict[str, dict] = {"stock": {}}
    for passes in args.passes:
        plan = {"start": args.start, "end": args.end, "eval_count": passes, "scale": args.scale}
        overrides = {"architectures": ["LoopedForCausalLM"], "loop_settings": plan}
        # Without the plugin, `model_impl` makes vLLM stop instead of running unlooped.
        runs[f"x{passes}"] = {"model_impl": "vllm", "hf_overrides": overrides}
    scores = {}
    for name, loop in runs.items():  # each run gets a process, whose exit frees the GPU
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            scores[name] = pool.submit(score, args, loop).result()
    print(json.dumps(scores))
