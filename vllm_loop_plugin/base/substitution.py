"""Replaces a module that one of vLLM's constructors builds with no way to override it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


@contextlib.contextmanager
def substituting(makers: Mapping[str, Callable[[Any], nn.Module]]) -> Iterator[None]:
    """A module assigned under one of these names is replaced by `maker(module)`.

    That happens at once, so a large embedding is freed before the layers are allocated.
    """

    def substitute(parent: nn.Module, name: str, module: nn.Module) -> Any:
        return makers[name](module) if name in makers else module

    with register_module_module_registration_hook(substitute):
        yield
