import os

import pytest
import torch
from hypothesis import settings

from tests.support import HAS_GPU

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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
