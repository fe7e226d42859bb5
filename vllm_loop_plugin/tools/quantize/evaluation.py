"""Measures a quantized checkpoint against its original, reading it back from disk."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.w4.svdquant.reference import dequantize
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat
from vllm_loop_plugin.quantization.svdquant.tensors import known_names, unpack, unpack_tensor
from vllm_loop_plugin.tools.quantize.decoder import Decoder
from vllm_loop_plugin.tools.quantize.source import Source

_TOKENS_AT_ONCE = 256  # bounds the memory of logits


def _reader(written: Source, device: torch.device) -> Callable[[str, torch.Size], Tensor]:
    """Returns a function that reads a tensor, dequantized, by its original name and shape."""
    target = NunchakuFormat.parse(written.config["quantization_config"])

    def read(name: str, shape: torch.Size) -> Tensor:
        module, _, leaf = name.rpartition(".")
        scheme = target.scheme(module)
        if scheme is None or f"{module}.qweight" not in written:
            return written[name]
        if leaf == "bias":
            return unpack_tensor(name, leaf, written[name], scheme, shape[0], 0, target.rank)
        kinds = known_names(scheme)
        stored = {k: written[f"{module}.{k}"] for k in kinds if f"{module}.{k}" in written}
        on_device = {kind: tensor.to(device) for kind, tensor in stored.items()}
        return dequantize(unpack(on_device, scheme, shape[0], shape[1], target.rank))

    return read


def kl_divergence(
    decoder: Decoder, written: Source, windows: Tensor, advance: Callable[[], None]
) -> float:
    """The mean over tokens of KL(original || quantized), in nats, with 16-bit activations."""
    original, read = decoder.embed(windows), _reader(written, decoder.device)
    quantized = list(original)
    for visit in decoder.visits:
        decoder.run(decoder.layer(visit.layer), visit, original)
        decoder.run(decoder.layer(visit.layer, read), visit, quantized)
        advance()
    for index in set(range(decoder.plan.num_stored)) - set(decoder.plan.visits):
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
