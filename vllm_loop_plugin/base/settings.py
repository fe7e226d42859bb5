"""The plugin's own settings: `--additional-config '{"vllm_loop_plugin": {...}}'`."""

from typing import Any, Literal

import torch
from vllm.platforms import current_platform

from vllm_loop_plugin.base.validation import StrictModel

KEY = "vllm_loop_plugin"
# Why a tuned path is off
ASKED_FOR_THE_REFERENCE = "--additional-config asks for the reference kernels"
NO_GPU = "there is no NVIDIA GPU"


class Settings(StrictModel):
    kernels: Literal["auto", "reference"] = "auto"
    svdquant_activation_bits: Literal[16, 4] = 16

    @classmethod
    def of(cls, additional_config: object) -> "Settings":
        given = additional_config.get(KEY, {}) if isinstance(additional_config, dict) else {}
        return cls.parse(f"--additional-config {KEY}", given)


def why_no_gpu_kernels(vllm_config: Any) -> str | None:
    if Settings.of(vllm_config.additional_config).kernels != "auto":
        return ASKED_FOR_THE_REFERENCE
    return None if current_platform.is_cuda() else NO_GPU


def uses_gpu_kernels(vllm_config: Any) -> bool:
    return why_no_gpu_kernels(vllm_config) is None


def why_no_hopper_kernels(vllm_config: Any) -> str | None:
    """For a worker: it tries NVRTC on the current GPU."""
    from vllm_loop_plugin.kernels.runtime.ops import find_hopper_fault

    return why_no_gpu_kernels(vllm_config) or find_hopper_fault(torch.cuda.current_device())
