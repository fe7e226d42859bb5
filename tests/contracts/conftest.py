"""These tests need the official vLLM wheel, and no GPU: `make test-contracts` runs them."""

import functools
import os
from unittest import mock

import pytest

from tests.contracts import hopper

os.environ.pop("TRITON_INTERPRET", None)
hopper.install()


@pytest.fixture(autouse=True)
def environment():
    """vLLM turns features on for one model by setting variables of its process."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="session")
def kernels_compile_but_do_not_load():
    with mock.patch("vllm_loop_plugin.kernels.runtime.nvrtc.Kernel"):
        yield


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    from tests.contracts.models import CHECKPOINTS

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        CHECKPOINTS[name][0](folder)
        return folder

    return write


@pytest.fixture
def config_of(folder_of):
    from tests.contracts.models import serve_config

    return lambda name, **flags: serve_config(folder_of(name), name, **flags)
