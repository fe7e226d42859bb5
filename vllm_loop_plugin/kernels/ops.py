"""What all kernels share: registration with `torch.library`, and facts about the GPU."""

import functools
import importlib.util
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
def runs_hopper_kernels(device: torch.device) -> bool:
    """Whether our CUDA C++ can be compiled for this device."""
    is_hopper = supports_pdl(device) and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and importlib.util.find_spec("cuda.bindings") is not None
