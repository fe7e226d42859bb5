"""Runs a function on a Talker's `LLM` in a process of its own.

On a CPU, vLLM's V2 runner needs Triton's CPU back end. Triton's interpreter stands in for it.
"""

import os

from tests.support import HAS_GPU, ROOT
from tests.support.engine import SMALL_ENGINE, engine_environment
from tests.support.processes import in_own_process

TALKER_ENGINE = SMALL_ENGINE | {
    "config_format": "qwen3_omni_talker",
    "dtype": "bfloat16" if HAS_GPU else "float32",
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 1 << 26,
}
TALKER_ENVIRONMENT = {"VLLM_PLUGINS": "vllm_loop_plugin"}
if not HAS_GPU:
    TALKER_ENGINE["worker_cls"] = "cpu_talker.Worker"
    _PATHS = f"{ROOT}/tests/support/interpreter", os.environ.get("PYTHONPATH", str(ROOT))
    TALKER_ENVIRONMENT |= {
        "PYTHONPATH": os.pathsep.join(_PATHS),
        "TRITON_INTERPRET": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "1",
    }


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
