"""The calls to NVRTC and to the CUDA driver that `Program` is built on."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from vllm.utils import jit_monitor

from vllm_loop_plugin.base.compat import get_logger
from vllm_loop_plugin.kernels.runtime.card import Card

logger = get_logger(__name__)

Argument = torch.Tensor | float | ctypes.Structure | None
_NUMBERS: dict[type, Any] = {int: ctypes.c_int, float: ctypes.c_float}


def checked(result: tuple[Any, ...]) -> Any:
    """The bindings return (status, *values)."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"A CUDA call failed with {status!r}.")
    return values[0] if values else None


def version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcVersion()[1:]


def compile_cubin(source: str, file_name: str, options: Sequence[str]) -> bytes:
    from cuda.bindings import nvrtc

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), file_name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if int(status):
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed with {status!r}:\n{log.decode(errors='replace')}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A cubin loaded on a device, and launched on PyTorch's current stream."""

    def __init__(self, cubin: bytes, name: str, card: Card, threads: int, shared_bytes: int):
        from cuda.bindings import driver

        if jit_monitor.is_active():  # after the warm-up, vLLM warns in the same way for Triton
            logger.warning_once("NVRTC compilation during inference: %s. A request waited.", name)
        self._driver = driver
        with torch.cuda.device(card.device):
            torch.cuda.synchronize()  # makes the device's context current
            module = checked(driver.cuModuleLoadData(cubin))
            self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = self._config = driver.CUlaunchConfig()
        config.gridDimY, config.gridDimZ = 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.attrs, config.numAttrs = [early], int(card.has("pdl"))

    def __call__(self, blocks: int, *arguments: Argument) -> None:
        given = (0 if a is None else a for a in arguments)
        values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in given)
        types = tuple(
            None if isinstance(a, ctypes.Structure) else _NUMBERS.get(type(a), ctypes.c_void_p)
            for a in arguments
        )
        self._config.gridDimX = blocks
        self._config.hStream = self._driver.CUstream(torch.cuda.current_stream().cuda_stream)
        checked(self._driver.cuLaunchKernelEx(self._config, self._function, (values, types), 0))
