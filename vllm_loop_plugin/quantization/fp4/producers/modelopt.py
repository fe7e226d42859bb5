"""ModelOpt's `quantization_config`: which layer has which format."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from vllm_loop_plugin.base.validation import LayerPatterns, json_object, validate
from vllm_loop_plugin.quantization.fp4.formats import MODELOPT_NVFP4, Fp4Format, unsupported

MIXED = "MIXED_PRECISION"
_FP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
# ModelOpt never quantizes these, and does not always say so.
_TOWERS = ("vision_tower", "vision_model", "vit_large_projector")


def is_modelopt(config: dict[str, Any]) -> bool:
    producer = config.get("producer")
    is_producer = isinstance(producer, dict) and producer.get("name") == "modelopt"
    nested = config.get("quantization")
    is_legacy = isinstance(nested, dict) and "modelopt_quant_config" in nested
    return (
        is_producer
        or is_legacy
        or str(config.get("quant_method", "")).lower().startswith("modelopt")
    )


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """The shape of `config.json`, from that or from the nested one of `hf_quant_config.json`."""
    outer = {key: value for key, value in config.items() if key != "quantization"}
    inner = json_object("hf_quant_config.quantization", config.get("quantization") or {})
    return outer | inner | {"quant_method": "modelopt"}


def matches(name: str, pattern: str) -> bool:
    """A name or glob matches whole components, so `layers.3` leaves `layers.30` alone."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) is not None
    pattern = pattern.removesuffix(".weight").strip(".")
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


class _Exclusions(BaseModel):
    ignore: LayerPatterns = ()
    exclude_modules: LayerPatterns = ()


class ModelOpt:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = flatten(config)
        lists = validate(_Exclusions, "quantization_config", self.config)
        self._excluded = lists.ignore + lists.exclude_modules
        self._layers: dict[str, dict[str, Any]] | None = None
        if _algorithm(self.config) == MIXED:
            key = "quantization_config.quantized_layers"
            layers = json_object(key, self.config.get("quantized_layers"))
            self._layers = {name: json_object(f"{key}.{name}", layers[name]) for name in layers}

    def _recipes(self) -> list[dict[str, Any]]:
        return [self.config] if self._layers is None else list(self._layers.values())

    @property
    def has_fp4(self) -> bool:
        return any("NVFP4" in _algorithm(recipe) for recipe in self._recipes())

    def refuse_unsupported(self) -> None:
        for recipe in [self.config, *self._recipes()]:
            algorithm = _algorithm(recipe)
            if "FP4" in algorithm and algorithm not in _FP4_ALGORITHMS:
                raise unsupported(f"quant_algo {algorithm}")
            for key in ("pre_quant_scale", "weight_scale_encoding"):
                if recipe.get(key):
                    raise unsupported(f"{key} ({recipe[key]!r})")
            if "FP4" in algorithm and str(recipe.get("group_size") or 16) != "16":
                raise unsupported(f"{algorithm} with group_size {recipe['group_size']!r}")

    def is_excluded(self, names: Sequence[str]) -> bool:
        """`names` are the ways in which a checkpoint may spell one module."""
        patterns = [*self._excluded, *(_TOWERS if self._layers is None else ())]
        return any(matches(name, pattern) for name in names for pattern in patterns)

    def scheme(self, names: Sequence[str]) -> Fp4Format | dict[str, Any] | None:
        """An FP4 format, another format's recipe, or None where the config gives none."""
        recipe = self.config if self._layers is None else _find(self._layers, names)
        if recipe is None or _algorithm(recipe) not in _FP4_ALGORITHMS:
            return recipe
        groups = (recipe.get("config_groups") or {}).values()
        weight_only = groups and all(group.get("input_activations") is None for group in groups)
        return replace(MODELOPT_NVFP4, fp4_inputs=_algorithm(recipe) == "NVFP4" and not weight_only)

    def upstream_config(self, prefix: str, scheme: Fp4Format | dict[str, Any] | None) -> Any:
        """vLLM's own config for one layer, with nothing left for its rules on names to decide."""
        from vllm.model_executor.layers.quantization import modelopt

        if scheme is None:  # an attention layer, which takes cache scales if there are any
            cache = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
            return modelopt.ModelOptFp8Config.from_config({"quantization": cache})
        if isinstance(scheme, Fp4Format):
            scheme = {"quant_algo": "NVFP4" if scheme.fp4_inputs else "W4A16_NVFP4"}
        layer = {"quant_algo": MIXED, "quantized_layers": {prefix: scheme}}
        return modelopt.ModelOptMixedPrecisionConfig.from_config({"quantization": layer})


def _algorithm(recipe: dict[str, Any]) -> str:
    return str(recipe.get("quant_algo") or "").upper()


def _find(layers: dict[str, dict[str, Any]], names: Sequence[str]) -> dict[str, Any] | None:
    """The entry of a module, or of the block of experts that it is part of."""
    keys = (key for name in names for key in (name, "".join(name.partition(".experts")[:2])))
    return next((layers[key] for key in keys if key in layers), None)
