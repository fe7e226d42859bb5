"""Which kernels a quantized layer runs on."""

from dataclasses import dataclass
from enum import Enum

from vllm_loop_plugin.base.settings import ASKED_FOR_THE_REFERENCE, NO_GPU
from vllm_loop_plugin.base.tuned_paths import first_reason


class Backend(Enum):
    HOPPER = "the plugin's kernels"
    HUMMING = "Humming"
    MARLIN = "Marlin"
    NATIVE = "W4A4 on FP4 tensor cores"
    REFERENCE = "the slow PyTorch reference"


@dataclass(frozen=True)
class Situation:
    capability: int | None  # of an NVIDIA GPU, like 90
    has_humming: bool = True
    is_16_bit: bool = True
    kernels: str = "auto"  # the plugin's setting
    linear_backend: str = "auto"
    batch_invariant: bool = False

    def why_not_tuned(self, oldest_capability: int = 75) -> str | None:
        return first_reason(
            (self.kernels != "auto", ASKED_FOR_THE_REFERENCE),
            (self.capability is None, NO_GPU),
            ((self.capability or 0) < oldest_capability, "the GPU is too old"),
            (not self.is_16_bit, "they need a 16-bit --dtype"),
        )

    @property
    def is_tuned(self) -> bool:
        return self.why_not_tuned() is None

    def why_not_hopper(self, asked: str) -> str | None:
        """Why our Hopper kernels do not run. `asked` is the back end that the user named."""
        return self.why_not_tuned() or first_reason(
            (self.capability != 90, "they need a Hopper GPU"),
            (asked != "auto", f"a flag asks for {asked}"),
            # A sum must not depend on the number of tokens, and so neither must the kernel.
            (self.batch_invariant, "VLLM_BATCH_INVARIANT is set"),
        )

    def why_not_fp4_kernels(self, asked: str) -> str | None:
        lacks_humming = None if self.has_humming else "humming-kernels is not installed"
        return self.why_not_tuned() or lacks_humming or self.why_not_hopper(asked)

    def best_with_humming(self, asked: str) -> Backend:
        return Backend.HUMMING if self.why_not_hopper(asked) else Backend.HOPPER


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


def why_no_nunchaku_kernels(situation: Situation) -> str | None:
    """Without them, the reference runs."""
    if situation.linear_backend != "auto":
        raise ValueError(
            f"--linear-backend is {situation.linear_backend}, which cannot run Nunchaku's formats. "
            "Remove the flag."
        )
    return situation.why_not_tuned(oldest_capability=80)
