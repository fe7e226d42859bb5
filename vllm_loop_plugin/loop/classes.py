"""Ordinary models with layers repeated: one class per family, made when vLLM asks for it."""

import functools
import pkgutil
from typing import Any

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.loop.family import FAMILIES, LOOPED
from vllm_loop_plugin.loop.model import LoopedModel

_TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers"


@functools.cache
def __getattr__(name: str) -> Any:
    # One class cannot serve all: vLLM reads a model's abilities from its class.
    if name == LOOPED:
        raise BrokenContractError(f"{LOOPED} was not resolved to a family")
    for family in FAMILIES.values():
        if name == family.looped:
            base = family.built_on or family.architecture
            stock = pkgutil.resolve_name(base) if ":" in base else compat.native_model_class(base)
            if any(cls.__module__.startswith(_TRANSFORMERS_BACKEND) for cls in stock.__mro__):
                raise BrokenContractError(f"vLLM no longer has a {base} of its own to loop")
            return type(name, (LoopedModel, stock), {"__module__": __name__})
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
