"""Collects the Hessian of each linear layer's inputs, over every visit of its stored layer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from vllm_loop_plugin.loop.plan import Visit
from vllm_loop_plugin.tools.quantize.decoder import Decoder, States

_BANDS = 6  # x^T x is symmetric: covering its upper half in 6 bands takes 58% of the work


@dataclass
class InputStats:
    """The second moments of one activation in a layer, and the linear modules that consume it."""

    consumers: list[str]
    _sums: Tensor = field(repr=False)
    tokens: int = 0

    def add(self, x: Tensor) -> None:
        x, self._sums = x.reshape(-1, x.shape[-1]), self._sums.to(x.device)
        band = -(-x.shape[1] // _BANDS)
        for start in range(0, x.shape[1], band):
            self._sums[start : start + band, start:].addmm_(x.T[start : start + band], x[:, start:])
        self.tokens += len(x)

    def offload(self) -> None:
        """Frees the GPU until the next `add`."""
        self._sums = self._sums.cpu()

    def hessian(self) -> Tensor:
        """The mean of x x^T."""
        return self._sums.triu().add_(self._sums.triu(1).T).div_(self.tokens)


@contextlib.contextmanager
def _recording(layer: nn.Module, inputs: list[InputStats]) -> Iterator[list[InputStats]]:
    """Adds to `inputs` what `layer`'s linear modules get, grouping those with the same tensor."""
    by_consumer = {name: each for each in inputs for name in each.consumers}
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


CalibratedLayer = tuple[int, nn.Module, list[InputStats]]


def calibrated_layers(
    decoder: Decoder, windows: Tensor, advance: Callable[[], None]
) -> Iterator[CalibratedLayer]:
    """Yields each stored layer, which the caller may modify, with its unquantized input statistics.

    Between the passes of a loop, either the Hessians of the repeated layers must be kept, or each
    pass's hidden states. The statistics are the same, so this keeps whichever is smaller.
    `advance` is called for each visit before the last pass.
    """
    passes, states = _passes(decoder.visits), decoder.embed(windows)
    repeated = {visit.layer for visit in decoder.visits if visit.pass_index}
    linears = (m for i in repeated for m in decoder.empty_layer(i).modules())
    hessian_size = sum(m.in_features**2 for m in linears if isinstance(m, nn.Linear))
    state_size = (len(passes) - 1) * sum(state["hidden"].numel() for state in states)
    yield from _skipped_layers(decoder, list(states))
    walk = _keeping_hessians if hessian_size < state_size else _keeping_states
    yield from walk(decoder, passes, states, advance)


def visits_before_last_pass(decoder: Decoder) -> int:
    return sum(map(len, _passes(decoder.visits)[:-1]))


def _passes(visits: list[Visit]) -> list[dict[int, Visit]]:
    """The runs of consecutive layers, each with its visits by stored layer."""
    passes: list[dict[int, Visit]] = []
    for visit in visits:
        if not passes or max(passes[-1]) != visit.layer - 1:
            passes.append({})
        passes[-1][visit.layer] = visit
    return passes


def _keeping_hessians(
    decoder: Decoder, passes: list[dict[int, Visit]], states: States, advance: Callable[[], None]
) -> Iterator[CalibratedLayer]:
    """Runs the plan once, and yields each layer after its last visit."""
    last_visits = {visit.layer: visit for visit in decoder.visits}
    waiting: dict[int, list[InputStats]] = {}
    for visits in passes:
        for index, visit in visits.items():
            layer = decoder.layer(index)
            with _recording(layer, waiting.setdefault(index, [])):
                decoder.run(layer, visit, states)
            if visits is not passes[-1]:
                advance()
            if visit == last_visits[index]:
                yield index, layer, waiting.pop(index)
            for inputs in waiting.get(index, ()):
                inputs.offload()


def _keeping_states(
    decoder: Decoder, passes: list[dict[int, Visit]], states: States, advance: Callable[[], None]
) -> Iterator[CalibratedLayer]:
    """Runs the plan to get each pass's inputs. Then all passes go through the layers together."""
    by_pass = [states]
    for visits in passes[:-1]:
        by_pass.append(list(by_pass[-1]))
        for index, visit in visits.items():
            decoder.run(decoder.layer(index), visit, by_pass[-1])
            advance()
    for index in sorted(set(decoder.plan.visits)):
        layer = decoder.layer(index)
        with _recording(layer, []) as inputs:
            for visits, own_states in zip(passes, by_pass, strict=True):
                if index in visits:
                    decoder.run(layer, visits[index], own_states)
        yield index, layer, inputs


def _skipped_layers(decoder: Decoder, states: States) -> Iterator[CalibratedLayer]:
    """A layer that the plan skips gets the inputs that it would have in the unlooped model."""
    skipped = decoder.plan.skipped
    for index in range(max(skipped, default=-1) + 1):
        layer = decoder.layer(index)
        if index not in skipped:
            decoder.run(layer, Visit(index, 0), states)
            continue
        with _recording(layer, []) as inputs:
            decoder.run(layer, Visit(index, 0), states)
        yield index, layer, inputs
