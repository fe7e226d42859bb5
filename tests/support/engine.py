"""Runs a real engine in a process of its own, so that each starts as a user's would."""

import importlib.util
import os
from typing import NamedTuple

import torch

from tests.support import HAS_GPU
from tests.support.processes import in_own_process
from tests.support.requests import LogProbs, sample_image

SMALL_ENGINE = {
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 1 << 29,
    "gpu_memory_utilization": 0.05,
    # On a GPU the tests keep vLLM's default compilation and CUDA graphs.
    "enforce_eager": not HAS_GPU,
}
if HAS_GPU and importlib.util.find_spec("flashinfer") is None:
    SMALL_ENGINE["gdn_prefill_backend"] = "triton"
CHUNKS_OF_64 = {"long_prefill_token_threshold": 64}
# The CPU engine makes a pipeline's buffers only while it warms up for compiling.
TWO_STAGES = {"pipeline_parallel_size": 2, "enforce_eager": False}
TWO_STAGES |= {"compilation_config": {"backend": "eager"}}
TWO_RANKS = {"tensor_parallel_size": 2}
if torch.cuda.device_count() == 1:
    TWO_RANKS |= {
        "worker_cls": "tests.support.one_gpu.SharingWorker",
        "distributed_executor_backend": "mp",
        "disable_custom_all_reduce": True,
        "enforce_eager": True,  # Gloo cannot be captured in a CUDA graph
        "environment": {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"},
    }


class Run(NamedTuple):
    answers: list[LogProbs]
    tokens: list[list[int]]
    cached_tokens: list[int]
    preemptions: int
    weight_bytes: int | None  # None with several ranks
    num_caches: int | None
    probed: object
    log: str


def engine_environment(args):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if not HAS_GPU:
        environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    if args["enforce_eager"]:  # or the sampler spends half a minute compiling
        environment["TORCH_COMPILE_DISABLE"] = "1"
    return environment


def run_engine(model, requests, *, earlier=(), probe=None, environment=None, **engine_args):
    """Answer the requests as one batch, after any `earlier` ones. A failure raises the log.

    `probe` is then called with the `LLM`, in the engine's process.
    """
    args = SMALL_ENGINE | engine_args
    if args.get("tensor_parallel_size", 1) == args.get("pipeline_parallel_size", 1) == 1:
        args.setdefault("distributed_executor_backend", "uni")
    job = (str(model), earlier, requests, probe, args)
    is_single = args.get("distributed_executor_backend") == "uni"
    may_fork = not HAS_GPU and not environment and args["enforce_eager"] and is_single
    result, log = in_own_process(
        _run, job, engine_environment(args) | (environment or {}), may_fork
    )
    return Run(*result, log)


def _as_matrix(steps, vocabulary):
    return torch.tensor([[step[token].logprob for token in range(vocabulary)] for step in steps])


def _prompt(request):
    if request.has_image:
        return {"prompt": request.prompt, "multi_modal_data": {"image": sample_image()}}
    if request.embeddings is not None:
        return {"prompt_embeds": request.embeddings}
    salt = {"cache_salt": request.salt} if request.salt else {}
    return {"prompt_token_ids": request.prompt} | salt


def answer(llm, requests):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    vocabulary = llm.model_config.get_vocab_size()
    prompts = list(map(_prompt, requests))
    params = [
        SamplingParams(
            max_tokens=request.steps,
            ignore_eos=True,
            detokenize=False,
            temperature=float(request.forced_token is not None),
            # This is applied after the log-probabilities.
            allowed_token_ids=None if request.forced_token is None else [request.forced_token],
            extra_args=request.passes and {"loop_passes": request.passes},
            logprobs=vocabulary,
            prompt_logprobs=vocabulary if request.has_prefill else None,
        )
        for request in requests
    ]
    adapters = [r.adapter and LoRARequest("adapter", 1, r.adapter) for r in requests]
    outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    answers = [
        LogProbs(
            _as_matrix(output.prompt_logprobs[1:], vocabulary) if output.prompt_logprobs else None,
            _as_matrix(output.outputs[0].logprobs, vocabulary),
        )
        for output in outputs
    ]
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    return answers, tokens, [output.num_cached_tokens for output in outputs]


def metric(llm, name):
    (value,) = (m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")
    return value


def _packed_bytes(module, config):
    """With AVX-512, vLLM hands a matrix to oneDNN and leaves an empty parameter."""
    if not hasattr(module, "cpu_linear") or module.weight.numel():
        return 0
    if hasattr(module, "embedding_dim"):
        is_tied = getattr(config, "tie_word_embeddings", False)
        return 0 if is_tied else 2 * module.num_embeddings_padded * module.embedding_dim
    return 2 * module.input_size * module.output_size


def _weights_and_caches(model):
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    storages = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in model.parameters()}
    caches = sum(isinstance(module, AttentionLayerBase) for module in model.modules())
    packed = sum(_packed_bytes(module, model.config) for module in model.modules())
    return packed + sum(storage.nbytes() for storage in storages.values()), caches


def _run(model, earlier, requests, probe, args):
    from vllm import LLM

    llm = LLM(model, max_logprobs=-1, disable_log_stats=False, **args)
    is_local = args.get("distributed_executor_backend") == "uni"
    facts = llm.apply_model(_weights_and_caches)[0] if is_local else (None, None)
    if earlier:
        answer(llm, earlier)
    answers = answer(llm, requests)
    return *answers, metric(llm, "num_preemptions"), *facts, probe and probe(llm)
