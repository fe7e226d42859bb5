"""The routing kernel beside `torch.compile` of its reference: `python -m benchmarks.routing`.

One call is a merge, a router, a read and a norm at SenseNova-Loop's sizes. Calls are chained
in a CUDA graph, as in the model, and each has a router of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import (
    capture,
    copy_bytes_per_microsecond,
    describe_machine,
    median_microseconds,
)
from vllm_loop_plugin.families.sensenova.kernels.routing import fused, reference

HIDDEN, STREAMS, ROWS, ITERATIONS = 4096, 2, 8, 20
CALLS = 48
TOKENS = (1, 16, 64, 256, 1024, 2048, 8192)


def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


def draw_router() -> tuple[Any, ...]:
    weight = draw(ROWS, STREAMS * HIDDEN) / (STREAMS * HIDDEN) ** 0.5
    return weight, draw(ROWS), (0.2 * draw(HIDDEN)).bfloat16(), 1e-6, 1.0, ITERATIONS


def draw_state(tokens: int) -> tuple[torch.Tensor, ...]:
    streams = draw(tokens, STREAMS, HIDDEN).bfloat16()
    return draw(tokens, HIDDEN).bfloat16(), streams, draw(tokens, ROWS)


def chain(route: Callable[..., Any], state: Any, routers: list[tuple[Any, ...]]) -> None:
    for router in routers:
        state = route(*state, *router)


def main() -> None:
    torch.manual_seed(0)
    routers = [draw_router() for _ in range(CALLS)]
    compiled = torch.compile(reference.route, dynamic=False)
    bandwidth = copy_bytes_per_microsecond()
    print(describe_machine())
    print("| Tokens | Fused, us | `torch.compile`, us | Ratio | Byte floor, us |")
    print("|---|---|---|---|---|")
    for tokens in TOKENS:
        state = draw_state(tokens)
        outputs = (route(*state, *routers[0]) for route in (fused.route, reference.route))
        for got, expected in zip(*outputs, strict=True):
            assert (got - expected).float().norm() < 1e-3 * expected.float().norm()
        graphs = {
            name: capture(functools.partial(chain, route, state, routers))
            for name, route in {"fused": fused.route, "compiled": compiled}.items()
        }
        ours, theirs = (time / CALLS for time in median_microseconds(graphs, rounds=5).values())
        floor = (2 * sum(tensor.nbytes for tensor in state) + routers[0][0].nbytes) / bandwidth
        print(f"| {tokens} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f}x | {floor:.1f} |")


if __name__ == "__main__":
    main()
