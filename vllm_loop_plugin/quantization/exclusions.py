"""Completes a config's list of unquantized layers from the checkpoint's tensors.

Published lists leave out an unquantized MTP head, or name a vision tower in a way that vLLM misses.
"""

from collections.abc import Collection
from typing import Any

from vllm_loop_plugin.checkpoint.names import SCALE_NAMES

_LIST_KEYS = {
    "awq": "modules_to_not_convert",
    "fp8": "ignored_layers",
    "modelopt": "ignore",
    "compressed-tensors": "ignore",
}


def quant_method(hf_config: Any) -> str | None:
    config = getattr(hf_config, "quantization_config", None)
    return str(config.get("quant_method")).lower() if isinstance(config, dict) else None


def exclude_unquantized_layers(hf_config: Any, tensors: Collection[str]) -> None:
    """Adds each module that has a `weight` among the tensors, and no scale for it."""
    key = _LIST_KEYS.get(quant_method(hf_config) or "")
    if key is None:
        return
    modules = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
    plain = [m for m in modules if not any(f"{m}.{scale}" in tensors for scale in SCALE_NAMES)]
    config = hf_config.quantization_config
    listed = (
        config.get(key) or config.get("modules_to_not_convert") or config.get("exclude_modules")
    )
    hf_config.quantization_config = config | {key: list(dict.fromkeys([*(listed or ()), *plain]))}
