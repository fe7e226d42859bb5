"""What vLLM's layers expect around them, for a tool that builds some without an engine."""

import contextlib
import tempfile
from collections.abc import Iterator

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config


@contextlib.contextmanager
def single_rank(config: VllmConfig, backend: str = "gloo") -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        stack.enter_context(set_current_vllm_config(config))
        stack.callback(distributed.destroy_distributed_environment)
        stack.callback(distributed.destroy_model_parallel)
        distributed.init_distributed_environment(1, 0, store, 0, backend)
        distributed.initialize_model_parallel(1, 1)
        yield
