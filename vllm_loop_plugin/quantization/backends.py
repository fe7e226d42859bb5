"""Which kernels a quantized layer runs on."""

from dataclasses import dataclass
from enum import Enum


class Backend(Enum):
    HOPPER = "the plugin's kernels and Humming (W4A16)"
    HUMMING = "Humming (W4A16)"
    MARLIN = "Marlin (W4A16)"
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

    @property
    def is_tuned(self) -> bool:
        return (self.capability or 0) >= 75 and self.is_16_bit and self.kernels == "auto"

    def best_with_humming(self, asked: str) -> Backend:
        # A sum must not depend on the number of tokens, and so neither must the kernel.
        is_ours = self.capability == 90 and asked == "auto" and not self.batch_invariant
        return Backend.HOPPER if is_ours else Backend.HUMMING


def choose_backend(situation: Situation, can_be_w4a4: bool) -> Backend:
    """`can_be_w4a4`: the layer was made for FP4 inputs, and its shards share one global scale."""
    capability, asked = situation.capability or 0, situation.linear_backend
    is_tuned = situation.is_tuned
    if is_tuned and capability >= 100 and can_be_w4a4 and asked not in ("humming", "marlin"):
        return Backend.NATIVE  # which honours the other settings itself
    has_humming = is_tuned and situation.has_humming
    if asked not in (("auto", "humming") if has_humming else ("auto",)):
        # Marlin, for one, zeroes small block scales.
        raise ValueError(
            f"--linear-backend is {asked}, which loop_fp4 cannot run here with exact scales. "
            "Remove the flag, or name one of vLLM's own methods with --quantization."
        )
    return situation.best_with_humming(asked) if has_humming else Backend.REFERENCE


def choose_expert_backend(situation: Situation, asked: str) -> Backend:
    """`asked` is `--moe-backend`."""
    if situation.is_tuned and situation.has_humming and asked in ("auto", "humming"):
        return situation.best_with_humming(asked)
    if situation.is_tuned and asked in ("auto", "marlin") and not situation.batch_invariant:
        return Backend.MARLIN
    if asked == "auto":
        return Backend.REFERENCE
    raise ValueError(
        f"--moe-backend is {asked}, which loop_fp4 cannot run here. Remove the flag, or name one "
        "of vLLM's own methods with --quantization."
    )


def runs_nunchaku_kernels(situation: Situation) -> bool:
    """If not, the reference runs."""
    if situation.linear_backend != "auto":
        raise ValueError(
            f"--linear-backend is {situation.linear_backend}, which cannot run Nunchaku's formats. "
            "Remove the flag."
        )
    return situation.is_tuned and (situation.capability or 0) >= 80


def takes_over_awq(situation: Situation) -> bool:
    """vLLM has kernels for ordinary AWQ, so ours run only where they were measured faster."""
    is_default = situation.linear_backend == "auto" and not situation.batch_invariant
    return situation.is_tuned and situation.capability == 90 and is_default
