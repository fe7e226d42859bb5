"""The cases on which the routers' kernels are checked. See `kernels/runtime/self_check.py`."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.routing import fused, one_pass, reference
from vllm_loop_plugin.kernels.runtime.samples import seeded_normal
from vllm_loop_plugin.kernels.runtime.self_check import Case

Route = Callable[[], Sequence[Tensor]]


def _compare(ours: Route, expected: Route) -> tuple[Tensor, ...]:
    return tuple(torch.cat([y.flatten() for y in route()]) for route in (ours, expected))


def cases(
    streams: int,
    rows: int,
    hidden: int,
    iterations: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    in_one_pass: bool,
) -> Iterator[Case]:
    """vLLM has no routers. The rival of Triton is PyTorch, and that of `one_pass` is Triton."""
    draw, width = seeded_normal(device, dtype), streams * hidden
    router = (draw(rows, width).float() / width**0.5, draw(rows).float(), draw(hidden) / 4)
    for tokens in [one_pass.FEWEST_TOKENS] if in_one_pass else [1, 512]:
        operands = (draw(tokens, hidden), draw(tokens, streams, hidden), draw(tokens, rows).float())
        arguments = (*operands, *router, 1e-6, 1.0, iterations)
        expected = functools.partial(reference.route, *arguments)
        triton = functools.partial(fused.route, *arguments, may_take_one_pass=False)
        ours = functools.partial(triton, may_take_one_pass=in_one_pass)
        compare = functools.partial(_compare, ours, expected)
        yield Case(tokens, compare, ours, triton if in_one_pass else expected)
