import contextlib
import gc
import logging
import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import settings

from tests.support import HAS_GPU, SMOLLM
from tests.support.processes import inspect_classes_in_process

if not HAS_GPU:  # read when Triton is imported
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ["USE_HUB_KERNELS"] = "0"  # transformers is the oracle only with its own PyTorch code
if "PYTEST_XDIST_WORKER" in os.environ:  # threads would spin while they wait for a busy core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

collect_ignore = ["contracts"]  # they run in another environment, and only when named

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("engine"))  # the longest start first
    absent, reason = ("cpu", "needs the CPU engine") if HAS_GPU else ("gpu", "needs an NVIDIA GPU")
    for item in items:
        if item.get_closest_marker(absent):
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("hub"):
            item.fixturenames.insert(0, "smollm_in_the_cache")


@pytest.fixture(scope="session")
def smollm_in_the_cache():
    """vLLM downloads by a commit's list of files, which a mirror of the Hub may not give."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(SMOLLM)
    AutoModelForCausalLM.from_pretrained(SMOLLM)


@pytest.fixture(autouse=True, scope="module")
def imports_are_not_garbage():
    """vLLM collects garbage at each load, and would walk through all its modules each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fp8_left_as_loaded(monkeypatch):
    """The CPU engine has no FP8 kernels, but it can build and fill the layers."""
    from vllm.model_executor.layers.quantization import fp8, modelopt

    if not HAS_GPU:
        monkeypatch.setattr(fp8, "init_fp8_linear_kernel", MagicMock())
        for method in (fp8.Fp8LinearMethod, modelopt.ModelOptLinearMethod):
            monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)


@pytest.fixture
def other_cards_run_as_ptx():
    from tests.support import other_cards

    with other_cards.running_as_ptx() if HAS_GPU else contextlib.nullcontext():
        yield


def _log_of(prefix, monkeypatch):
    """Its `text` grows by each message. A handler would be lost when vLLM sets up its logging."""
    log, handle = SimpleNamespace(text=""), logging.Logger.handle

    def spy(logger, record):
        log.text += f"{record.getMessage()}\n" * record.name.startswith(prefix)
        handle(logger, record)

    monkeypatch.setattr(logging.Logger, "handle", spy)
    return log


@pytest.fixture
def warnings(monkeypatch):
    """All that the plugin logs."""
    return _log_of("vllm.vllm_loop_plugin", monkeypatch)


@pytest.fixture
def vllm_log(monkeypatch):
    return _log_of("vllm", monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def model_classes_are_inspected_in_this_process():
    inspect_classes_in_process()
