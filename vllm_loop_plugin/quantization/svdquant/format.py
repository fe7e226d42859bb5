"""The `quantization_config`, which docs/svdquant.md specifies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from vllm_loop_plugin.base.validation import Fields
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
        fields = Fields("quantization_config", quantization_config)
        version = fields.values.get("format_version", cls.version)
        if version not in VERSIONS:
            remedy = f"This plugin reads up to version {VERSIONS[-1]}. Upgrade it."
            fields.refuse("format_version", remedy)
        keys = ("quant_method", "format_version", "method", "rank", "weight", "activation")
        fields.allow_only(*keys, *_LISTS)
        fields.choice("method", ("svdquant",), default="svdquant")
        precision = _read_precision(fields)
        rank = fields.integer("rank", 0, HIGHEST_RANK) if "rank" in fields.values else cls.rank
        ignore, awq, unsigned = (tuple(fields.layer_patterns(key)) for key in _LISTS)
        read = cls(precision, rank, ignore, awq, unsigned, version)
        if read.unsigned_layers and precision != "int4":
            fields.refuse("unsigned_layers", "Only int4 has unsigned activations. Remove it.")
        return read

    def to_dict(self) -> dict[str, Any]:
        own = {"quant_method": NUNCHAKU, "format_version": self.version}
        numbers = {key: dict(value) for key, value in _NUMBERS[self.precision].items()}
        lists = {key: list(getattr(self, key)) for key in _LISTS if getattr(self, key)}
        return own | {"method": "svdquant", "rank": self.rank} | numbers | lists

    def scheme(self, *names: str) -> Scheme | None:
        """That of a linear layer with these spellings, or None if it is dense."""
        if _is_listed(self.ignore, names) or not all(map(is_in_decoder, names)):
            return None
        if _is_listed(self.awq_layers, names):
            return Scheme.AWQ if self.version == 1 else Scheme.SMOOTHED_AWQ
        if self.precision == "nvfp4":
            return Scheme.NVFP4
        return Scheme.UNSIGNED_INT4 if _is_listed(self.unsigned_layers, names) else Scheme.INT4


def _read_precision(fields: Fields) -> str:
    precisions = {numbers["weight"]["dtype"]: name for name, numbers in _NUMBERS.items()}
    weight = Fields(f"{fields.name}.weight", fields.values.get("weight", {}))
    precision = precisions[weight.choice("dtype", list(precisions))]
    for side, expected in _NUMBERS[precision].items():
        given = Fields(f"{fields.name}.{side}", fields.values.get(side, {}))
        given.allow_only(*expected)
        for key, value in expected.items():
            given.choice(key, [value], default=value)
    return precision
