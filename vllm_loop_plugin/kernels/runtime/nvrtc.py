"""CUDA C++ compiled at run time, so that the wheel is pure Python and users need no compiler."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from vllm.utils import jit_monitor

from vllm_loop_plugin.base.compat import get_logger

logger = get_logger(__name__)

_NUMBERS: dict[type, Any] = {int: ctypes.c_int, float: ctypes.c_float}


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return (status, *values)."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"A CUDA call failed with {status!r}.")
    return values[0] if values else None


def compile_cubin(source: str, defines: Mapping[str, int], architecture: str) -> bytes:
    """Needs no GPU. `architecture` is like "sm_90"."""
    from cuda.bindings import nvrtc

    options = [f"--gpu-architecture={architecture}", "--std=c++17"]
    options += [f"-D{name}={value}" for name, value in defines.items()]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if int(status):
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed with {status!r}:\n{log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A compiled kernel on the current device, launched with PDL on PyTorch's current stream.

    PDL lets it start before the kernel ahead of it has ended, so it must run
    `griddepcontrol.wait` before it touches anything but weights, or be made with `pdl=False`.
    """

    def __init__(
        self, cubin: bytes, name: str, threads: int, shared_bytes: int = 0, pdl: bool = True
    ) -> None:
        from cuda.bindings import driver

        if jit_monitor.is_active():  # it watches Triton from the end of the warm-up, but not NVRTC
            logger.warning_once("NVRTC compilation during inference: %s. A request waited.", name)
        self._driver = driver
        torch.cuda.synchronize()  # makes the device's context current
        module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = self._config = driver.CUlaunchConfig()
        config.gridDimY, config.gridDimZ = 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [early], int(pdl)

    def __call__(self, blocks: int, *arguments: torch.Tensor | float | None) -> None:
        """A tensor is passed as its address, None as a null pointer, and a number in 32 bits."""
        given = (0 if a is None else a for a in arguments)
        values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in given)
        types = tuple(_NUMBERS.get(type(a), ctypes.c_void_p) for a in arguments)
        self._config.gridDimX = blocks
        self._config.hStream = self._driver.CUstream(torch.cuda.current_stream().cuda_stream)
        _checked(self._driver.cuLaunchKernelEx(self._config, self._function, (values, types), 0))
