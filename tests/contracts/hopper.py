"""Makes vLLM's CUDA wheel believe in an H200, on a machine with no GPU or driver.

Configs resolve, and models are built, as they would be on that card. Their tensors stay on the
host, and no kernel can run.
"""

import contextlib
import ctypes
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

CARD = SimpleNamespace(
    name="NVIDIA H200", major=9, minor=0, total_memory=141 << 30, multi_processor_count=132
)


def _load_extensions():
    """They register vLLM's ops, and link to the driver. An empty library takes its place."""
    with tempfile.TemporaryDirectory() as folder:
        driver = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{driver.name}", "-o", driver]
        subprocess.run(command, check=True)
        ctypes.CDLL(str(driver))
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    for name in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn"):
        importlib.import_module(f"vllm.{name}")
    sys.setdlopenflags(flags)


def install():
    """Call it before anything imports vLLM."""
    # As in a Ray actor that has no GPU yet: vLLM then keeps Triton without asking for a driver.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # or vLLM asks NVIDIA's server for kernels
    import vllm.platforms

    _load_extensions()
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    torch.cuda.get_device_properties = lambda *_: CARD
    torch.cuda.get_device_capability = lambda *_: (CARD.major, CARD.minor)
    torch.cuda.get_device_name = lambda *_: CARD.name
    torch.cuda.current_device = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = mock.Mock
    vllm.platforms._current_platform = NonNvmlCudaPlatform()


@contextlib.contextmanager
def as_capability(major, minor):
    from vllm.platforms import current_platform

    forget = current_platform.get_device_capability.cache_clear
    try:
        with mock.patch.multiple(CARD, major=major, minor=minor):
            forget()
            yield
    finally:
        forget()


class TensorsOnTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith(("cuda", "0")):
            kwargs = kwargs | {"device": "cpu"}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **kwargs)
