"""Runs a function on a Talker's `LLM` in a process of its own."""

from tests.support import HAS_GPU
from tests.support.engine import SMALL_ENGINE, engine_environment
from tests.support.processes import in_own_process
from tests.support.v2_runner import V2_ENVIRONMENT

TALKER_ENGINE = SMALL_ENGINE | {
    "config_format": "qwen3_omni_talker",
    "dtype": "bfloat16" if HAS_GPU else "float32",
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 1 << 26,
}
TALKER_ENVIRONMENT = {"VLLM_PLUGINS": "vllm_loop_plugin"} | V2_ENVIRONMENT
if not HAS_GPU:
    TALKER_ENGINE["worker_cls"] = "cpu_talker.Worker"


def on_talker(folder, work, **engine_args):
    """Returns `work(llm)`. A failure raises the log."""
    return on_talker_with_log(folder, work, **engine_args)[0]


def on_talker_with_log(folder, work, **engine_args):
    args = TALKER_ENGINE | {"distributed_executor_backend": "uni"} | engine_args
    environment = engine_environment(args) | TALKER_ENVIRONMENT
    return in_own_process(_run, (str(folder), work, args), environment)


def _run(folder, work, args):
    from vllm import LLM

    return work(LLM(folder, disable_log_stats=False, **args))
