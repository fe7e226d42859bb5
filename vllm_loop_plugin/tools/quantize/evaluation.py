"""Measures a quantized checkpoint against its original, reading it back from disk."""

import math
from collections.abc import Callable

from torch import Tensor

from vllm_loop_plugin.tools.quantize.decoder import Decoder, Reader

_TOKENS_AT_ONCE = 256  # bounds the memory of logits


def kl_divergence(
    decoder: Decoder, read: Reader, windows: Tensor, advance: Callable[[], None]
) -> float:
    """The mean over tokens of KL(original || quantized), in nats, with 16-bit activations."""
    original = decoder.embed(windows)
    quantized = list(original)
    for visit in decoder.visits:
        decoder.run(decoder.layer(visit.layer), visit, original)
        decoder.run(decoder.layer(visit.layer, read), visit, quantized)
        advance()
    for index in decoder.plan.skipped:
        decoder.layer(index, read)  # vLLM loads a skipped layer too, so it must be readable
    total = 0.0
    chunks = (decoder.outputs(each).split(_TOKENS_AT_ONCE) for each in (original, quantized))
    for states in zip(*chunks, strict=True):
        expected, got = (decoder.logits(state).log_softmax(-1) for state in states)
        total += float((expected.exp() * (expected - got)).sum())
    if not math.isfinite(total):
        raise ValueError(
            "The model's outputs overflow, before or after quantizing, so the loss cannot be "
            "measured and nothing was written. Check that the original model gives sensible text."
        )
    return total / windows.numel()
