"""Collects the Hessian of each linear layer's inputs, over every visit of its stored layer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.quantize.decoder import Decoder, States

_BANDS = 6  # x^T x is symmetric: covering its upper half in 6 bands takes 58% of the work


@dataclass
class InputStats:
    """The second moments of one activation in a layer, and the linear modules that consume it."""

    consumers: list[str]
    _sums: Tensor = field(repr=False)
    tokens: int = 0

    def add(self, x: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        band = -(-x.shape[1] // _BANDS)
        for start in range(0, x.shape[1], band):
            self._sums[start : start + band, start:].addmm_(x.T[start : start + band], x[:, start:])
        self.tokens += len(x)

    def hessian(self) -> Tensor:
        """The mean of x x^T."""
        return self._sums.triu().add_(self._sums.triu(1).T).div_(self.tokens)


@contextlib.contextmanager
def _recording(layer: nn.Module) -> Iterator[list[InputStats]]:
    """Records the inputs of `layer`'s linear modules, grouping those that get the same tensor."""
    inputs: list[InputStats] = []
    by_consumer: dict[str, InputStats] = {}
    seen: list[tuple[Tensor, InputStats]] = []

    def before_linear(name: str, module: nn.Module, args: tuple[Tensor]) -> None:
        (x,) = args
        if name not in by_consumer:
            origin = next((origin for tensor, origin in reversed(seen) if tensor is x), None)
            if origin is None:
                origin = InputStats([], x.new_zeros(x.shape[-1], x.shape[-1]))
                inputs.append(origin)
                seen.append((x, origin))
            origin.consumers.append(name)
            by_consumer[name] = origin
        if by_consumer[name].consumers[0] == name:
            by_consumer[name].add(x)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_hook(lambda *_: seen.clear()))
        for name, module in layer.named_modules():
            if isinstance(module, nn.Linear):
                hook = module.register_forward_pre_hook(functools.partial(before_linear, name))
                hooks.enter_context(hook)
        yield inputs


def _passes(plan: Plan) -> list[range]:
    """The plan's runs of consecutive layers."""
    passes = [plan.slices[0]]
    for layers in plan.slices[1:]:
        if passes[-1].stop == layers.start:
            passes[-1] = range(passes[-1].start, layers.stop)
        else:
            passes.append(layers)
    return passes


def visits_before_statistics(plan: Plan) -> int:
    return sum(map(len, _passes(plan)[:-1]))


def calibrated_layers(
    decoder: Decoder, windows: Tensor, advance: Callable[[], None]
) -> Iterator[tuple[int, nn.Module, list[InputStats]]]:
    """Yields each stored layer, which the caller may modify, with its unquantized input statistics.

    Hessians are too large to keep for all layers at once. So the plan is first run to get the
    hidden states at the start of each pass, and then all passes advance through the stored layers
    together. `advance` is called for each visit of that first run.
    """
    plan, passes = decoder.plan, _passes(decoder.plan)
    states: list[States] = [decoder.embed(windows)]
    for layers in passes[:-1]:
        states.append(list(states[-1]))
        for index in layers:
            decoder.run(decoder.layer(index), index, states[-1])
            advance()
    # A layer that the plan skips is calibrated on the inputs it would get in the unlooped model.
    skipped = set(range(plan.num_stored)) - set(plan.visits)
    unlooped = list(states[0]) if skipped else []

    for index in range(plan.num_stored):
        layer = decoder.layer(index)
        visitors = [state for state, layers in zip(states, passes, strict=True) if index in layers]
        if visitors and index < max(skipped, default=0):
            decoder.run(layer, index, unlooped)
        with _recording(layer) as inputs:
            for state in visitors or [unlooped]:
                decoder.run(layer, index, state)
        yield index, layer, inputs
