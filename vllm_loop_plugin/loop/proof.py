"""Proves on a model's first forward pass that it follows its plan.

vLLM's attention ops find their cache by looking up a name in the forward context, also inside a
compiled graph. So the names that are looked up show which caches the real pass used, and in which
order. vLLM makes that pass while it starts, to measure memory.
"""

from itertools import groupby
from typing import Any

import torch
from torch import nn
from vllm.config import CompilationConfig, CompilationMode
from vllm.forward_context import get_forward_context

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import BrokenContractError

logger = compat.get_logger(__name__)


class _RecordedLookups(dict[str, Any]):
    def __init__(self, layers: dict[str, Any]) -> None:
        super().__init__(layers)
        self.names: list[str] = []

    def __getitem__(self, name: str) -> Any:
        if not torch.compiler.is_compiling():
            self.names.append(name)
        return super().__getitem__(name)


def check_visits(used: list[str], caches: list[list[str]]) -> None:
    """`used` are the names that a pass looked up, and `caches` the names of each visit's caches."""
    visit_of = {name: visit for visit, names in enumerate(caches) for name in names}
    # An attention layer looks itself up once to write its cache and once to read it.
    order = [visit for visit, _ in groupby(visit_of[name] for name in used if name in visit_of)]
    with_caches = [visit for visit, names in enumerate(caches) if names]  # an MLP alone has none
    if order != with_caches or not visit_of.keys() <= set(used):
        raise BrokenContractError(
            f"the plan has {len(with_caches)} visits with a cache of their own, but a forward "
            f"pass used the caches of visits {order}"
        )


def check_visits_on_first_pass(
    model: nn.Module, caches: list[list[str]], compilation: CompilationConfig
) -> None:
    if compilation.mode == CompilationMode.STOCK_TORCH_COMPILE:  # it would compile the hooks too
        logger.warning("The loop plan is not verified, since the whole model is compiled.")
        return

    def record(*_: object) -> None:
        context = get_forward_context()  # vLLM makes a new one for each step
        context.no_compile_layers = _RecordedLookups(context.no_compile_layers)

    def check(*_: object) -> None:
        check_visits(get_forward_context().no_compile_layers.names, caches)
        for hook in hooks:
            hook.remove()

    hooks = model.register_forward_pre_hook(record), model.register_forward_hook(check)
