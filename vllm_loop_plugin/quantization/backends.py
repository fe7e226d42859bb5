"""Which kernels a quantized layer runs on."""

import importlib.util
from dataclasses import dataclass
from enum import Enum

import torch
from vllm import envs
from vllm.config import get_current_vllm_config

from vllm_loop_plugin.base.settings import Settings
from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.kernels.runtime.card import Card, platform_card
from vllm_loop_plugin.kernels.runtime.support import ASKED_FOR_THE_REFERENCE, NO_GPU


class Backend(Enum):
    PLUGIN = "the plugin's kernels"
    HUMMING = "Humming"
    MARLIN = "Marlin"
    NATIVE = "W4A4 on FP4 tensor cores"
    REFERENCE = "the slow PyTorch reference"


@dataclass(frozen=True)
class KernelContext:
    """All that decides a layer's kernels, apart from its weights."""

    card: Card
    has_humming: bool = True
    is_16_bit: bool = True
    kernels: str = "auto"  # this and the next are the plugin's settings
    activations: str = "auto"
    linear_backend: str = "auto"
    batch_invariant: bool = False

    def why_only_reference(self, oldest_capability: int = 75) -> str | None:
        return first_reason(
            (self.kernels != "auto", ASKED_FOR_THE_REFERENCE),
            (not self.card.capability, NO_GPU),
            (self.card.capability < oldest_capability, "the GPU is too old"),
            (not self.is_16_bit, "they need a 16-bit --dtype"),
        )

    def why_not_plugin_kernels(self, asked: str) -> str | None:
        """`asked` is the back end that the user named."""
        return self.why_only_reference() or first_reason(
            (not self.card.has("bf16"), "they need an Ampere or later GPU"),
            (asked != "auto", f"a flag asks for {asked}"),
            # A sum must not depend on the number of tokens, and so neither must the kernel.
            (self.batch_invariant, "VLLM_BATCH_INVARIANT is set"),
        )

    def why_not_fp4_kernels(self, asked: str) -> str | None:
        lacks_humming = None if self.has_humming else "humming-kernels is not installed"
        return self.why_only_reference() or lacks_humming or self.why_not_plugin_kernels(asked)

    def best_with_humming(self, asked: str) -> Backend:
        return Backend.HUMMING if self.why_not_plugin_kernels(asked) else Backend.PLUGIN


def current_context(scheme: str | None, dtype: torch.dtype) -> KernelContext:
    """`scheme` is the prefix of the keys of `linear_backend_per_quant` that apply."""
    config = get_current_vllm_config()
    settings = Settings.of(config.additional_config)
    by_format = config.kernel_config.linear_backend_per_quant or {}
    asked = (name for key, name in by_format.items() if scheme and key.startswith(scheme.lower()))
    return KernelContext(
        card=platform_card(),
        has_humming=importlib.util.find_spec("humming") is not None,
        is_16_bit=dtype.itemsize == 2,
        kernels=settings.kernels,
        activations=settings.activations,
        linear_backend=next(asked, config.kernel_config.linear_backend),
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )


def choose_backend(context: KernelContext, *, can_be_w4a4: bool) -> Backend:
    """`can_be_w4a4`: the layer was made for FP4 inputs, and its shards share one global scale."""
    on_gpu, asked = context.why_only_reference() is None, context.linear_backend
    wants_w4a4 = can_be_w4a4 and context.activations == "auto"
    if on_gpu and context.card.has("fp4") and wants_w4a4 and asked not in ("humming", "marlin"):
        return Backend.NATIVE  # vLLM's method, which honours the other settings itself
    has_humming = on_gpu and context.has_humming
    if asked not in (("auto", "humming") if has_humming else ("auto",)):
        # Marlin, for one, zeroes small block scales.
        raise ValueError(
            f"--linear-backend is {asked}, which loop_fp4 cannot run here with exact scales. "
            "Remove the flag, or name one of vLLM's own methods with --quantization."
        )
    return context.best_with_humming(asked) if has_humming else Backend.REFERENCE


def choose_expert_backend(context: KernelContext, asked: str) -> Backend:
    """`asked` is `--moe-backend`."""
    on_gpu = context.why_only_reference() is None
    if on_gpu and context.has_humming and asked in ("auto", "humming"):
        return context.best_with_humming(asked)
    if on_gpu and asked in ("auto", "marlin") and not context.batch_invariant:
        return Backend.MARLIN
    if asked == "auto":
        return Backend.REFERENCE
    raise ValueError(
        f"--moe-backend is {asked}, which loop_fp4 cannot run here. Remove the flag, or name one "
        "of vLLM's own methods with --quantization."
    )


def why_no_nunchaku_kernels(context: KernelContext) -> str | None:
    """If there is a reason, the layer runs on the reference."""
    if context.linear_backend != "auto":
        raise ValueError(
            f"--linear-backend is {context.linear_backend}, which cannot run Nunchaku's formats. "
            "Remove the flag."
        )
    return context.why_only_reference(oldest_capability=80)
