"""The docs' commands for a 24 GB card, under a memory cap: `python -m benchmarks.small_card MODEL`.

The model is full-size, with random weights, and answers a prompt that nearly fills its context.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.configs import AWQ, MINICPM3, SENSENOVA
from benchmarks.timing import describe_machine
from tests.support.engine import SMALL_ENGINE
from tests.support.sensenova_checkpoint import write_processor

CAP_BYTES = 22 * 10**9
CUDA_BYTES = 10**9  # of those, for CUDA's context and kernels
# name -> config, the docs' flags, and the prompt's length
MODELS = {
    "minicpm3": (MINICPM3, {}, 32000),
    "awq": (SENSENOVA | AWQ, {"max_model_len": 65536, "max_num_seqs": 16}, 65000),
}


def shrink_the_card() -> None:
    """vLLM picks its defaults and sizes its cache by what it is told. PyTorch enforces it."""
    from vllm.platforms import current_platform

    usable = CAP_BYTES - CUDA_BYTES
    torch.cuda.set_per_process_memory_fraction(usable / torch.cuda.mem_get_info()[1])
    type(current_platform).get_device_total_memory = lambda *_: CAP_BYTES
    torch.accelerator.get_memory_info = lambda *_: (
        usable - torch.cuda.memory_reserved(),
        CAP_BYTES,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    config, flags, length = MODELS[parser.parse_args().model]
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    shrink_the_card()
    flags = flags | {"load_format": "dummy"}
    if "gdn_prefill_backend" in SMALL_ENGINE:
        flags["gdn_prefill_backend"] = SMALL_ENGINE["gdn_prefill_backend"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        write_processor(SENSENOVA["vision_config"], Path(folder))
        llm = LLM(folder, **flags)
        prompt = {"prompt_token_ids": torch.randint(256, (length,)).tolist()}
        params = SamplingParams(max_tokens=16, ignore_eos=True, logprobs=0, detokenize=False)
        (answer,) = llm.generate(prompt, params, use_tqdm=False)[0].outputs
    assert len(answer.token_ids) == 16
    assert -torch.inf < answer.cumulative_logprob < 0
    print(f"{describe_machine()}; context {llm.model_config.max_model_len}")
    print(f"Answered {length} tokens; PyTorch took {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
