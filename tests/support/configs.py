"""vLLM's configs and models in the test's own process, for what needs no engine."""

import contextlib
from unittest import mock

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

from tests.support import HAS_GPU
from tests.support.engine import SMALL_ENGINE
from vllm_loop_plugin.tools.single_rank import single_rank as rank_of_a_tool

TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers.base.Base"


def engine_config(folder, **args):
    args = SMALL_ENGINE | {"enforce_eager": True} | args
    return EngineArgs(str(folder), **args).create_engine_config()


@contextlib.contextmanager
def single_rank(config):
    # That backend would change transformers' own classes, which are later tests' oracle.
    untouched = mock.patch(f"{TRANSFORMERS_BACKEND}._decorate_cls_for_torch_compile")
    backend = "nccl" if HAS_GPU else "gloo"
    with untouched, rank_of_a_tool(config, backend), torch.no_grad():
        yield


def load_model(folder, **args):
    config = engine_config(folder, **args)
    with single_rank(config):
        return get_model(vllm_config=config)
