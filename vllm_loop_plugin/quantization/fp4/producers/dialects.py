"""The interface to each producer's `quantization_config`, which is called its dialect."""

from collections.abc import Sequence
from typing import Any, Protocol

from vllm_loop_plugin.base.validation import json_object
from vllm_loop_plugin.quantization.fp4.formats import split_layer
from vllm_loop_plugin.quantization.fp4.producers.experts_only import (
    DEEPSEEK_V4_METHOD,
    GPT_OSS_METHODS,
    ExpertsOnly,
)
from vllm_loop_plugin.quantization.fp4.producers.modelopt import ModelOpt, is_modelopt


class Dialect(Protocol):
    config: dict[str, Any]

    @property
    def has_fp4(self) -> bool: ...
    def refuse_unsupported(self) -> None: ...
    def is_excluded(self, names: Sequence[str]) -> bool: ...
    def scheme(self, names: Sequence[str]) -> Any: ...
    def upstream_config(self, prefix: str, scheme: Any) -> Any: ...


def read_dialect(quantization_config: object) -> Dialect | None:
    config = json_object("quantization_config", quantization_config)
    if is_modelopt(config):
        return ModelOpt(config)
    if str(config.get("quant_method", "")).lower().replace("_", "-") == "compressed-tensors":
        # Importing the library takes a second.
        from vllm_loop_plugin.quantization.fp4.producers.compressed_tensors import CompressedTensors

        return CompressedTensors(config)
    if config.get("quant_method") in (*GPT_OSS_METHODS, DEEPSEEK_V4_METHOD):
        return ExpertsOnly(config)
    return None


def scheme_of_layer(dialect: Dialect, whole: Sequence[str], parts: dict[str, list[str]]) -> Any:
    """The one scheme of a layer that vLLM fuses from `parts`, or None if it is not quantized.

    `whole` spells the layer itself, which a checkpoint that is fused on disk goes by.
    """
    excluded = {part: dialect.is_excluded(names) for part, names in parts.items()}
    if not any(excluded.values()) and dialect.is_excluded(whole):
        return None
    schemes = {p: None if excluded[p] else dialect.scheme(names) for p, names in parts.items()}
    first, *others = schemes.values()
    if any(scheme != first for scheme in others):
        kinds = ", ".join(
            f"{part} is {'not quantized' if s is None else getattr(s, 'name', 'in another format')}"
            for part, s in schemes.items()
        )
        raise split_layer(whole[0], kinds)
    return dialect.scheme(whole) if first is None and not any(excluded.values()) else first
