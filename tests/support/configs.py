"""vLLM's configs and models in the test's own process, for what needs no engine."""

import contextlib
import tempfile
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

from tests.support import HAS_GPU
from tests.support.engine import SMALL_ENGINE

TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers.base.Base"


def engine_config(folder, **args):
    args = SMALL_ENGINE | {"enforce_eager": True} | args
    return EngineArgs(str(folder), **args).create_engine_config()


@contextlib.contextmanager
def single_rank(config):
    # That backend would change transformers' own classes, which are later tests' oracle.
    untouched = mock.patch(f"{TRANSFORMERS_BACKEND}._decorate_cls_for_torch_compile")
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config), untouched:
        backend = "nccl" if HAS_GPU else "gloo"
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend)
        initialize_model_parallel(1, 1)
        try:
            with torch.no_grad():
                yield
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


def load_model(folder, **args):
    config = engine_config(folder, **args)
    with single_rank(config):
        return get_model(vllm_config=config)
