"""Whether an engine runs the plugin's kernels. A `why_no_` function returns None if it does."""

import functools
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_loop_plugin.base.settings import Settings
from vllm_loop_plugin.kernels.runtime.card import card_of

ASKED_FOR_THE_REFERENCE = "--additional-config asks for the reference kernels"
NO_GPU = "there is no NVIDIA GPU"


def why_no_gpu_kernels(vllm_config: Any) -> str | None:
    """For Triton kernels, which run on any NVIDIA GPU."""
    if Settings.of(vllm_config.additional_config).kernels != "auto":
        return ASKED_FOR_THE_REFERENCE
    return None if current_platform.is_cuda() else NO_GPU


def uses_gpu_kernels(vllm_config: Any) -> bool:
    return why_no_gpu_kernels(vllm_config) is None


def why_no_cuda_kernels(vllm_config: Any, *, portable: bool = False) -> str | None:
    """For kernels in CUDA C++. Only a worker may ask, since this tries NVRTC on its GPU.

    A `portable` kernel compiles for any GPU from Ampere on, and must then pass `self_check.py`.
    """
    if reason := why_no_gpu_kernels(vllm_config):
        return reason
    device = current_device()
    if not (portable or card_of(device).is_tuned):
        return "its kernels need a Hopper GPU"
    return find_cuda_fault(device)


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


@functools.cache
def find_cuda_fault(device: torch.device) -> str | None:
    from vllm_loop_plugin.kernels.runtime.program import Program, load

    if not card_of(device).has("bf16"):
        return "its kernels need an Ampere or later GPU"
    try:
        load([Program("kernels/runtime/empty.cu", "empty", card_of(device), (), threads=32)])
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC does not work here ({error})"
    return None
