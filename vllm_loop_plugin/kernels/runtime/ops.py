"""Registers launchers with `torch.library`, and gives Triton kernels their launch options."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from vllm_loop_plugin.kernels.runtime.card import card_of

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("vllm_loop_plugin", "FRAGMENT")


def custom_op(
    fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a launcher one opaque node under `torch.compile`; `fake` allocates its outputs.

    Eager callers skip the dispatcher, which takes longer than a small kernel runs.
    """

    def register(launcher: Callable[P, R]) -> Callable[P, R]:
        name = launcher.__name__
        _LIBRARY.define(name + torch.library.infer_schema(launcher, mutates_args=mutates))
        _LIBRARY.impl(name, launcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)
        op = getattr(getattr(torch.ops, _LIBRARY.ns), name)

        @functools.wraps(launcher)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (op if torch.compiler.is_compiling() else launcher)(*args, **kwargs)

        return call

    return register


def aligned(rows: torch.Tensor) -> torch.Tensor:
    """Contiguous and at a multiple of 16 bytes, as the GEMMs read their inputs."""
    is_aligned = rows.is_contiguous() and rows.data_ptr() % 16 == 0
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)


def pdl_options(device: torch.device) -> dict[str, Any]:
    """Launch options for a Triton kernel that calls `triton_pdl.await_inputs`."""
    return {"PDL": True, "launch_pdl": True} if card_of(device).has("pdl") else {"PDL": False}
