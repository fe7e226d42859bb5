"""What an NVIDIA GPU can do. Code asks for a capability, and not for an architecture's name."""

import functools
from typing import Literal, NamedTuple

import torch
from vllm.platforms import current_platform

GpuFeature = Literal["bf16", "fp8", "pdl", "clusters", "bf16_multiply", "wgmma", "fp4"]

_ALL_LATER = 1000
_CAPABILITIES: dict[GpuFeature, range] = {
    "bf16": range(80, _ALL_LATER),
    "fp8": range(89, _ALL_LATER),
    "pdl": range(90, _ALL_LATER),  # programmatic dependent launch: a kernel may start early
    # GeForce Blackwell has clusters too. But they serve to put every SM to work on a small layer,
    # and a fraction of its SMs already keeps its memory busy.
    "clusters": range(90, 120),
    "bf16_multiply": range(90, _ALL_LATER),
    "wgmma": range(90, 100),
    "fp4": range(100, _ALL_LATER),
}
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # other GPUs since Ampere have 99


class Card(NamedTuple):
    capability: int  # the compute capability, like 90; 0 for any other device
    sms: int = 0
    device: torch.device | None = None

    def has(self, feature: GpuFeature) -> bool:
        return self.capability in _CAPABILITIES[feature]

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return 1024 * _SHARED_KIB.get(self.capability, 99)

    @property
    def is_tuned(self) -> bool:
        """Whether the plugin's CUDA kernels have been tested and timed on this architecture.

        On any other, a kernel must pass `self_check.py`.
        """
        return self.capability == 90


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or torch.version.hip:
        return Card(0)
    facts = torch.cuda.get_device_properties(device)
    return Card(10 * facts.major + facts.minor, facts.multi_processor_count, device)


def platform_card() -> Card:
    """The capabilities of vLLM's GPU, for a process that must not initialize CUDA."""
    is_nvidia = current_platform.is_cuda()
    return Card(current_platform.get_device_capability().to_int() if is_nvidia else 0)
