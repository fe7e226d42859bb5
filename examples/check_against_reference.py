"""Compare the plugin with the publisher's transformers code, on a SenseNova-Loop checkpoint.

    python examples/check_against_reference.py sensenova/SenseNova-Loop-9B --trust-remote-code

vLLM continues a prompt, and the reference then scores the same tokens. They run one after the
other, so the GPU holds one model at a time. `--reference` names a BF16 checkpoint to compare a
quantized one with; the distance then includes the loss from quantizing.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

PROMPT = "The lighthouse keeper climbed the stairs every evening, and every evening he counted"
STEPS = 16


def run_plugin(model, text, engine_args):
    """Returns the tokens, the length of the prompt, and a row of log-probabilities for each."""
    from vllm import LLM, SamplingParams

    llm = LLM(model, max_logprobs=-1, **({"max_model_len": 1024, "max_num_seqs": 1} | engine_args))
    size = llm.model_config.get_vocab_size()
    params = SamplingParams(
        temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=size, prompt_logprobs=size
    )
    params.detokenize = False
    (output,) = llm.generate(text, params, use_tqdm=False)
    answer = output.outputs[0]
    steps = [*output.prompt_logprobs[1:], *answer.logprobs]
    rows = torch.tensor([[step[token].logprob for token in range(size)] for step in steps])
    return [*output.prompt_token_ids, *answer.token_ids], len(output.prompt_token_ids), rows.numpy()


@torch.no_grad()
def run_reference(model, tokens):
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.bfloat16, trust_remote_code=True
    ).to(device)
    logits = reference(input_ids=torch.tensor([tokens[:-1]], device=device), use_cache=False).logits
    return logits[0].float().log_softmax(-1).cpu()


def distance(got, expected):
    """Relative L2 error, with each row centred."""
    got, expected = (rows - rows.mean(-1, keepdim=True) for rows in (got, expected))
    return float((got - expected).norm() / expected.norm())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--reference", help="the checkpoint for transformers; MODEL by default")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the publisher's code")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument(
        "--limit", type=float, default=0.03, help="the largest distance that passes"
    )
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vllm.LLM")
    args = parser.parse_args()
    if not args.trust_remote_code:
        parser.error(
            "the reference is code in the checkpoint. Read it, and add --trust-remote-code."
        )

    # A subprocess frees the GPU on exit, and keeps the plugin's config class out of this process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        job = pool.submit(run_plugin, args.model, args.prompt, args.engine_args)
        tokens, prompt_length, rows = job.result()
    got, expected = torch.from_numpy(rows), run_reference(args.reference or args.model, tokens)

    distances = []
    for name, part in {"prefill": slice(prompt_length - 1), "decode": slice(-STEPS, None)}.items():
        distances.append(distance(got[part], expected[part]))
        agreement = (got[part].argmax(-1) == expected[part].argmax(-1)).float().mean()
        print(f"{name}: distance {distances[-1]:.4f}, same likeliest token {agreement:.0%}")
    if not all(value <= args.limit for value in distances):
        sys.exit(f"The distance is above {args.limit}.")


if __name__ == "__main__":
    main()
