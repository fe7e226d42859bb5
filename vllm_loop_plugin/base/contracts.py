"""Checks, at the start of an engine, that vLLM still does what a feature assumes.

A feature depends on these checks and not on a version number. Where a tuned path has a plain one
to fall back on, a failed check turns it off with a warning. Anywhere else it stops the start.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import vllm

from vllm_loop_plugin.base.compat import NEWEST_TESTED_VLLM

_NAMED = inspect.Parameter.POSITIONAL_OR_KEYWORD
_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class BrokenContractError(ValueError):
    def __init__(self, fault: str, other_remedy: str = "") -> None:
        tested = "{}.{}".format(*NEWEST_TESTED_VLLM)
        is_tested = vllm.__version__.startswith(f"{tested}.")
        remedy = "report it" if is_tested else f"install vLLM {tested}"
        super().__init__(
            f"vllm-loop-plugin cannot run this model on vLLM {vllm.__version__}: {fault}. "
            f"Upgrade the plugin, or {remedy}. {other_remedy}".rstrip()
        )


def agrees(got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether a tuned path's result is within a relative distance of its reference's."""
    got, expected = got.float(), expected.float()
    return bool((got - expected).norm() <= tolerance * expected.norm())


def find_lost_override(*classes: type) -> str | None:
    """Describes a method marked `@override` that vLLM has dropped, or calls in another way.

    Python does not notice either. The method would never run, or would get the wrong arguments.
    """
    for cls in classes:
        ours = [base for base in cls.__mro__ if base.__module__.startswith("vllm_loop_plugin.")]
        upstream = [b for b in cls.__mro__ if b not in ours or "stands_in_for_vllm" in vars(b)]
        for name, member in (item for base in ours for item in vars(base).items()):
            if not getattr(_function_of(member), "__override__", False):
                continue
            theirs = next((vars(base)[name] for base in upstream if name in vars(base)), None)
            if theirs is None:
                return f"{cls.__name__} overrides `{name}`, which vLLM no longer has"
            if not _takes_the_same_arguments(_function_of(member), _function_of(theirs)):
                return f"{cls.__name__} overrides `{name}`, whose arguments vLLM has changed"
    return None


def require_overrides(*classes: type, other_remedy: str = "") -> None:
    if fault := find_lost_override(*classes):
        raise BrokenContractError(fault, other_remedy)


def _function_of(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _takes_the_same_arguments(ours: Callable[..., Any], upstream: Any) -> bool:
    """An argument may have been renamed, but not moved, dropped, or added unseen."""
    if not callable(upstream):  # an attribute, which the plugin makes a property
        return True
    own, theirs = (list(inspect.signature(f).parameters.values()) for f in (ours, upstream))
    we_take_any, they_take_any = (any(p.kind in _ANY_NUMBER for p in ps) for ps in (own, theirs))
    own_order, their_order = ([p.name for p in ps if p.kind is _NAMED] for ps in (own, theirs))
    shared = min(len(own_order), len(their_order))
    added = {p.name for p in theirs[shared:] if p.kind not in _ANY_NUMBER} - {p.name for p in own}
    dropped = [p for p in own[shared : len(own_order)] if p.default is inspect.Parameter.empty]
    is_moved = any(
        their_order.index(name) != place
        for place, name in enumerate(own_order)
        if name in their_order
    )
    return not is_moved and (we_take_any or not added) and (they_take_any or not dropped)
