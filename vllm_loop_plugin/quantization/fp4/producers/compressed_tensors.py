"""compressed-tensors' `quantization_config`, read and matched by that library."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.utils.match import is_match, match_targets
from pydantic import BaseModel
from torch import nn

from vllm_loop_plugin.base.validation import LayerPatterns, invalid, validate
from vllm_loop_plugin.quantization.fp4.formats import (
    COMPRESSED_MXFP4,
    COMPRESSED_NVFP4,
    Fp4Format,
    unsupported,
)

_FORMATS = {("tensor_group", 16): COMPRESSED_NVFP4, ("group", 32): COMPRESSED_MXFP4}


def _is_float(bits: int, arguments: Any) -> bool:
    return arguments is not None and (arguments.num_bits, arguments.type) == (bits, "float")


_is_fp4, _is_fp8 = functools.partial(_is_float, 4), functools.partial(_is_float, 8)


class _Config(BaseModel):
    ignore: LayerPatterns = ()
    config_groups: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None


def _read_group(name: str, group: object) -> QuantizationScheme:
    """A group is a scheme, or a preset's name with a list of targets."""
    key = f"quantization_config.config_groups.{name}"
    library = f"The installed compressed-tensors {version('compressed-tensors')} cannot read it"
    try:
        if isinstance(group, list):
            return preset_name_to_scheme(name, group)
        return validate(QuantizationScheme, key, group)
    except KeyError:
        raise invalid(key, group, f"{library}: it has no such preset. Upgrade vLLM.") from None
    except ValueError as error:
        raise ValueError(f"{error} {library}: correct the config, or upgrade vLLM.") from None


class CompressedTensors:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self._parsed = validate(_Config, "quantization_config", config)
        self._excluded = list(self._parsed.ignore)
        groups = [_read_group(*group) for group in (self._parsed.config_groups or {}).items()]
        self._schemes = {target: group for group in groups for target in group.targets}
        self._linear = nn.Linear(1, 1, device="meta")  # what the quantizer saw

    @property
    def has_fp4(self) -> bool:
        return any(_is_fp4(scheme.weights) for scheme in self._schemes.values())

    def refuse_unsupported(self) -> None:
        if self.config.get("transform_config"):
            raise unsupported("a transform_config (rotations at run time)")
        if (sparsity := (self._parsed.sparsity_config or {}).get("format", "dense")) != "dense":
            raise unsupported(f"a sparsity_config with the format {sparsity!r}")
        for weights in (scheme.weights for scheme in self._schemes.values()):
            if _is_fp4(weights) and not (
                weights.symmetric and (weights.strategy, weights.group_size) in _FORMATS
            ):
                raise unsupported(
                    f"FP4 with strategy {weights.strategy!r}, group_size {weights.group_size} "
                    f"and symmetric {weights.symmetric}"
                )

    def is_excluded(self, names: Sequence[str]) -> bool:
        """`names` are the ways in which a checkpoint may spell one module."""
        return any(is_match(name, self._linear, self._excluded) for name in names)

    def scheme(self, names: Sequence[str]) -> Fp4Format | QuantizationScheme | None:
        """An FP4 format, another format's scheme, or None where the config gives none."""
        # The library lists a name's targets best first. Those by class are the last resort.
        by_name = (t for name in names for t in match_targets(name, nn.Module(), self._schemes))
        target = next(by_name, None) or next(
            iter(match_targets(names[0], self._linear, self._schemes)), None
        )
        scheme = self._schemes.get(target)
        if scheme is None or not _is_fp4(scheme.weights):
            return scheme
        fp4 = _FORMATS[scheme.weights.strategy, scheme.weights.group_size]
        inputs = scheme.input_activations
        return replace(fp4, fp4_inputs=_is_fp4(inputs), fp8_inputs=_is_fp8(inputs))

    def upstream_config(self, prefix: str, scheme: Any) -> Any:
        """vLLM's own config for one layer, with nothing left for its rules on names to decide."""
        from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
            CompressedTensorsConfig,
        )

        if isinstance(scheme, Fp4Format):
            scheme = preset_name_to_scheme(scheme.name + ("" if scheme.fp4_inputs else "A16"), [])
        everything = {"targets": ["re:.*"]}
        groups = {"layer": scheme.model_dump(mode="json") | everything} if scheme else {}
        layer = {"config_groups": groups, "ignore": []}
        return CompressedTensorsConfig.from_config(copy.deepcopy(self.config | layer))
