"""What all kernels share: registration with `torch.library`, and facts about the GPU."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("vllm_loop_plugin", "FRAGMENT")


def custom_op(fake: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a launcher one opaque node under `torch.compile`; `fake` allocates its outputs.

    Eager callers skip the dispatcher, which takes longer than a small kernel runs.
    """

    def register(launcher: Callable[P, R]) -> Callable[P, R]:
        name = launcher.__name__
        _LIBRARY.define(name + torch.library.infer_schema(launcher, mutates_args=()))
        _LIBRARY.impl(name, launcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)
        op = getattr(getattr(torch.ops, _LIBRARY.ns), name)

        @functools.wraps(launcher)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (op if torch.compiler.is_compiling() else launcher)(*args, **kwargs)

        return call

    return register


@functools.cache
def supports_pdl(device: torch.device) -> bool:
    """Whether a kernel can start while the one before it ends (Hopper and later)."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


def pdl_options(device: torch.device) -> dict[str, Any]:
    """Launch options for a Triton kernel that calls `triton_pdl.await_inputs`."""
    return {"PDL": True, "launch_pdl": True} if supports_pdl(device) else {"PDL": False}


@functools.cache
def find_hopper_fault(gpu: int) -> str | None:
    """Why our CUDA C++ for sm_90 cannot run on this NVIDIA GPU, if it cannot."""
    from vllm_loop_plugin.kernels.runtime import nvrtc

    if torch.cuda.get_device_capability(gpu) != (9, 0):
        return "its kernels need a Hopper GPU"
    try:
        source = 'extern "C" __global__ void empty() {}'
        nvrtc.Kernel(nvrtc.compile_cubin(source, {}, "sm_90"), "empty", threads=32)
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC does not work here ({error})"
    return None


def runs_hopper_kernels(device: torch.device) -> bool:
    return supports_pdl(device) and find_hopper_fault(device.index or 0) is None
