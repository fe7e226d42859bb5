"""The tensors on disk by layer, and the format that each layer is in."""

import re
from collections import Counter, defaultdict

from vllm_loop_plugin.tools.inspect.source import Header, Headers

_PLAIN = {"BF16": "BF16", "F16": "FP16", "F32": "FP32", "F64": "FP64"}
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales")


def by_layer(headers: Headers) -> dict[str, Headers]:
    """Layer -> the last part of a tensor's name -> its header."""
    layers: dict[str, Headers] = defaultdict(dict)
    for name, header in headers.items():
        # gpt-oss joins the kind to the layer's name.
        layer, _, kind = re.sub(r"(?<=_proj)_(?=blocks$|scales$|bias$)", ".", name).rpartition(".")
        layers[layer][kind] = header
    return dict(layers)


def _first(tensors: Headers, *kinds: str) -> Header | None:
    return next((tensors[kind] for kind in kinds if kind in tensors), None)


def format_of(tensors: Headers) -> str | None:
    """None for a layer that is not quantized."""
    if "wscales" in tensors:
        if "wzeros" in tensors:
            return "Nunchaku AWQ"
        return "SVDQuant " + ("nvfp4" if tensors["wscales"].dtype == "F8_E4M3" else "int4")
    codes = _first(tensors, "weight_packed", "qweight", "blocks", "weight")
    scales = _first(tensors, *_SCALES)
    if codes is None or codes.dtype in _PLAIN:
        return None
    if codes.dtype.startswith("F8"):
        return "FP8"
    if codes.dtype == "I32":
        return "packed integers"
    if scales is not None and scales.dtype == "F8_E4M3":
        return "NVFP4"
    is_mxfp4 = scales is not None and codes.size == 16 * scales.size
    return "MXFP4" if is_mxfp4 else "INT8" if codes.dtype == "I8" else "packed bytes"


def bytes_by_format(layers: dict[str, Headers], quant_method: str) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tensors in layers.values():
        name = format_of(tensors)
        if name == "packed integers" and quant_method in ("awq", "gptq"):
            name = quant_method.upper()
        for header in tensors.values():
            sizes[name or _PLAIN.get(header.dtype, header.dtype)] += header.nbytes
    return dict(sizes.most_common())


def loaded_bytes(layer: str, tensors: Headers, value_bytes: int) -> int:
    """A dense layer is held in the model's dtype, and a router in FP32."""
    if format_of(tensors):
        return sum(header.nbytes for header in tensors.values())
    return (4 if ".mhc_" in layer else value_bytes) * sum(h.size for h in tensors.values())
