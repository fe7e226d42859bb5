"""The `quantization_config`, which docs/svdquant.md specifies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from pydantic import Field

from vllm_loop_plugin.base.validation import LayerPatterns, StrictModel, invalid, json_object
from vllm_loop_plugin.quantization import NUNCHAKU

VERSIONS = (1, 2)  # they differ only in AWQ layers
HIGHEST_RANK = 1024

_E4M3 = "fp8_e4m3_nan"
# Nunchaku's fields `weight` and `activation`, by precision.
_NUMBERS: dict[str, dict[str, dict[str, Any]]] = {
    "int4": {
        "weight": {"dtype": "int4", "group_size": 64, "scale_dtype": None},
        "activation": {"dtype": "int4", "group_size": 64, "scale_dtype": None},
    },
    "nvfp4": {
        "weight": {"dtype": "fp4_e2m1_all", "group_size": 16, "scale_dtype": [None, _E4M3]},
        "activation": {"dtype": "fp4_e2m1_all", "group_size": 16, "scale_dtype": _E4M3},
    },
}
_LISTS = ("ignore", "awq_layers", "unsigned_layers")
_IN_A_NUMBERED_LAYER = re.compile(r"\.\d+\.")
_BESIDE_THE_DECODER = re.compile(r"(^|[._])(visual|vision|audio|projector|mtp)[._]")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate|mhc_\w+)(\.|$)")


class Scheme(Enum):
    """How one layer is stored."""

    INT4 = "SVDQuant int4"
    UNSIGNED_INT4 = "SVDQuant int4 with unsigned activations"
    NVFP4 = "SVDQuant nvfp4"
    AWQ = "AWQ"  # version 1: any smoothing is folded into the module before the layer
    SMOOTHED_AWQ = "AWQ with smoothing"  # version 2: the layer has it as a tensor

    @property
    def is_awq(self) -> bool:
        return self in (Scheme.AWQ, Scheme.SMOOTHED_AWQ)

    @property
    def group(self) -> int:
        return _NUMBERS["nvfp4" if self is Scheme.NVFP4 else "int4"]["weight"]["group_size"]


def is_in_decoder(name: str) -> bool:
    """Whether the format covers a linear layer: not the head, a tower, the MTP head or a router."""
    is_beside = _BESIDE_THE_DECODER.search(name) or _ROUTER.search(name)
    return bool(_IN_A_NUMBERED_LAYER.search(name)) and not is_beside


def _is_listed(patterns: Sequence[str], names: Sequence[str]) -> bool:
    return any(
        re.match(pattern[3:], name)
        if pattern.startswith("re:")
        else f"{name}.".startswith(f"{pattern}.")
        for pattern in patterns
        for name in names
    )


@dataclass(frozen=True)
class NunchakuFormat:
    """Each list holds the checkpoint's module names, names of their parents, or `re:` patterns."""

    precision: str = "int4"  # or "nvfp4"; of the SVDQuant layers
    rank: int = 32
    ignore: tuple[str, ...] = ()  # wins over the other lists
    awq_layers: tuple[str, ...] = ()  # wins over `unsigned_layers`
    unsigned_layers: tuple[str, ...] = ()
    version: int = 1

    @classmethod
    def parse(cls, quantization_config: object) -> "NunchakuFormat":
        name = "quantization_config"
        version = json_object(name, quantization_config).get("format_version", cls.version)
        if version not in VERSIONS:  # checked first, since a later version may have other keys
            remedy = f"This plugin reads up to version {VERSIONS[-1]}. Upgrade it."
            raise invalid(f"{name}.format_version", version, remedy)
        read = _StoredConfig.parse(name, quantization_config)
        precision = _read_precision(read)
        if read.unsigned_layers and precision != "int4":
            remedy = "Only int4 has unsigned activations. Remove it."
            raise invalid(f"{name}.unsigned_layers", list(read.unsigned_layers), remedy)
        lists = (read.ignore, read.awq_layers, read.unsigned_layers)
        return cls(precision, read.rank, *lists, version)

    def to_dict(self) -> dict[str, Any]:
        own = {"quant_method": NUNCHAKU, "format_version": self.version}
        numbers = {key: dict(value) for key, value in _NUMBERS[self.precision].items()}
        lists = {key: list(getattr(self, key)) for key in _LISTS if getattr(self, key)}
        return own | {"method": "svdquant", "rank": self.rank} | numbers | lists

    def scheme(self, *names: str) -> Scheme | None:
        """That of a linear layer with these spellings, or None if it is unquantized."""
        if _is_listed(self.ignore, names) or not all(map(is_in_decoder, names)):
            return None
        if _is_listed(self.awq_layers, names):
            return Scheme.AWQ if self.version == 1 else Scheme.SMOOTHED_AWQ
        if self.precision == "nvfp4":
            return Scheme.NVFP4
        return Scheme.UNSIGNED_INT4 if _is_listed(self.unsigned_layers, names) else Scheme.INT4


class _StoredConfig(StrictModel):
    quant_method: Any = None
    format_version: Any = None
    method: Literal["svdquant"] = "svdquant"
    rank: int = Field(32, ge=0, le=HIGHEST_RANK, description=f"an integer from 0 to {HIGHEST_RANK}")
    weight: dict[str, Any] = Field({}, description="a JSON object")
    activation: dict[str, Any] = Field({}, description="a JSON object")
    ignore: LayerPatterns = ()
    awq_layers: LayerPatterns = ()
    unsigned_layers: LayerPatterns = ()


class _Numbers(StrictModel):
    dtype: Any = None
    group_size: Any = None
    scale_dtype: Any = None


def _read_precision(config: _StoredConfig) -> str:
    """The weights' dtype decides every other value of `weight` and `activation`."""
    if (dtype := config.weight.get("dtype")) not in ("int4", "fp4_e2m1_all"):
        remedy = "Set it to 'int4' or 'fp4_e2m1_all'."
        raise invalid("quantization_config.weight.dtype", dtype, remedy)
    precision = "int4" if dtype == "int4" else "nvfp4"
    for side, expected in _NUMBERS[precision].items():
        name, given = f"quantization_config.{side}", getattr(config, side)
        _Numbers.parse(name, given)
        for key, value in given.items():
            if value != expected[key]:
                raise invalid(f"{name}.{key}", value, f"Set it to {expected[key]!r}.")
    return precision
