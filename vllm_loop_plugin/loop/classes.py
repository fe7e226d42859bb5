"""Makes the class of each looped architecture when vLLM asks for it.

One class cannot serve all architectures, because vLLM reads a model's abilities from its class.
"""

import functools
from typing import Any

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.loop.family import REGISTERED
from vllm_loop_plugin.loop.model import LoopedModel, LoopedOrdinaryModel

_TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers"


@functools.cache
def with_loop(upstream: type) -> type:
    """The subclass keeps the name, by which vLLM recognizes some of its classes."""
    return type(upstream.__name__, (LoopedOrdinaryModel, upstream), {"__module__": __name__})


@functools.cache
def __getattr__(name: str) -> Any:
    """The class of a family's own architecture, whose mixins expect vLLM's native layers."""
    if name not in REGISTERED or name not in REGISTERED[name].architectures:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    family = REGISTERED[name]
    base = family.architectures[name].architecture
    upstream = compat.native_model_class(base)
    if any(cls.__module__.startswith(_TRANSFORMERS_BACKEND) for cls in upstream.__mro__):
        raise BrokenContractError(f"vLLM no longer has a {base} of its own to loop")
    return type(name, (*family.mixins, LoopedModel, upstream), {"__module__": __name__})
