import logging
import os
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import settings

from tests.support import HAS_GPU, SMOLLM

if not HAS_GPU:  # read when Triton is imported
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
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
def warnings(caplog):
    """vLLM's logger does not pass its records on to pytest's."""
    logger = logging.getLogger("vllm.vllm_loop_plugin")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
