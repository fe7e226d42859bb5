"""Names the format of each layer on disk, from the names and dtypes of its tensors."""

import re
from collections import Counter, defaultdict

import torch

from vllm_loop_plugin.checkpoint.headers import Headers

_PLAIN = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}
_CODES = ("weight_packed", "qweight", "blocks", "weight")
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales")


def _format_of(tensors: Headers, quant_method: str) -> str | None:
    """Returns None for a layer that is not quantized."""
    if "wzeros" in tensors:
        return "Nunchaku AWQ"
    if "wscales" in tensors:
        return "SVDQuant " + ("nvfp4" if tensors["wscales"].itemsize == 1 else "int4")
    codes = next((tensors[kind] for kind in _CODES if kind in tensors), None)
    scales = next((tensors[kind] for kind in _SCALES if kind in tensors), None)
    if codes is None or codes.is_floating_point():
        return "FP8" if codes is not None and codes.itemsize == 1 else None
    if codes.dtype == torch.int32:
        return quant_method.upper() if quant_method in ("awq", "gptq") else "packed integers"
    if scales is not None and scales.dtype == torch.float8_e4m3fn:
        return "NVFP4"
    is_mxfp4 = scales is not None and codes.numel() == 16 * scales.numel()
    return "MXFP4" if is_mxfp4 else "INT8" if codes.dtype == torch.int8 else "packed bytes"


def bytes_by_format(headers: Headers, quant_method: str) -> dict[str, int]:
    layers: dict[str, Headers] = defaultdict(dict)
    for name, header in headers.items():
        # gpt-oss writes `down_proj_blocks` where others write `down_proj.blocks`.
        layer, _, kind = re.sub(r"(?<=_proj)_(?=blocks$|scales$|bias$)", ".", name).rpartition(".")
        layers[layer][kind] = header
    sizes: Counter[str] = Counter()
    for tensors in layers.values():
        quantized = _format_of(tensors, quant_method)
        for header in tensors.values():
            sizes[quantized or _PLAIN.get(header.dtype, str(header.dtype))] += header.nbytes
    return dict(sizes.most_common())
