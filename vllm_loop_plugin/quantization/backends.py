"""Which kernels an FP4 layer runs on."""

from dataclasses import dataclass
from enum import Enum


class Backend(Enum):
    HOPPER = "the plugin's kernels for few and many tokens, and Humming between (W4A16)"
    HUMMING = "Humming (W4A16)"
    NATIVE = "vLLM's kernel for FP4 tensor cores (W4A4)"
    REFERENCE = "the PyTorch reference (W4A16), which is slow"


@dataclass(frozen=True)
class Situation:
    capability: int | None  # of an NVIDIA GPU, like 90
    has_humming: bool = True
    is_16_bit: bool = True
    kernels: str = "auto"  # the plugin's setting
    linear_backend: str = "auto"
    batch_invariant: bool = False


def choose_backend(situation: Situation, can_be_w4a4: bool) -> Backend:
    """`can_be_w4a4`: the layer was made for FP4 inputs, and its shards share one global scale."""
    capability, asked = situation.capability or 0, situation.linear_backend
    is_tuned = capability >= 75 and situation.is_16_bit and situation.kernels == "auto"
    if is_tuned and capability >= 100 and can_be_w4a4 and asked not in ("humming", "marlin"):
        return Backend.NATIVE  # which honours the other settings itself
    has_humming = is_tuned and situation.has_humming
    if asked not in (("auto", "humming") if has_humming else ("auto",)):
        # Marlin, for one, zeroes small block scales.
        raise ValueError(
            f"--linear-backend is {asked}, which loop_fp4 cannot run here with exact scales. "
            "Remove the flag, or name one of vLLM's own methods with --quantization."
        )
    if not has_humming:
        return Backend.REFERENCE
    # A sum must not depend on the number of tokens, and so neither must the kernel.
    if capability == 90 and asked == "auto" and not situation.batch_invariant:
        return Backend.HOPPER
    return Backend.HUMMING
