"""Makes the class of each looped architecture when vLLM asks for it.

One class cannot serve all architectures, because vLLM reads a model's abilities from its class.
"""

import functools
import pkgutil
from typing import Any

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.loop.family import REGISTERED
from vllm_loop_plugin.loop.model import LoopedModel

_TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers"


@functools.cache
def __getattr__(name: str) -> Any:
    if name == LOOPED:
        raise BrokenContractError(f"{LOOPED} was not resolved to a family")
    if name not in REGISTERED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    family = REGISTERED[name]
    base = family.architectures[name].built_on or family.architectures[name].architecture
    upstream = pkgutil.resolve_name(base) if ":" in base else compat.native_model_class(base)
    if any(cls.__module__.startswith(_TRANSFORMERS_BACKEND) for cls in upstream.__mro__):
        raise BrokenContractError(f"vLLM no longer has a {base} of its own to loop")
    return type(name, (*family.mixins, LoopedModel, upstream), {"__module__": __name__})
