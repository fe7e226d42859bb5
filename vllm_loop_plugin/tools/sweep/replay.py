"""Runs one prefill step of an engine again, with the layers in other orders.

A prefill of whole prompts reads only what it has just written to the cache. So a repeat needs no
cache of its own here, and any plan can run on the attention metadata of that one step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from vllm.forward_context import ForwardContext, override_forward_context

from vllm_loop_plugin.loop.model import LoopedOrdinaryModel
from vllm_loop_plugin.loop.scaling import scale_updates
from vllm_loop_plugin.loop.visits import shallow_copy

State = Any  # what a layer returns, or None before the first layer


class Step(NamedTuple):
    """A call of the model by the engine."""

    inputs: dict[str, Any]
    context: ForwardContext
    hidden_states: Tensor


def _copy(state: State) -> State:
    """Layers change their inputs in place."""
    return tree_map_only(Tensor, Tensor.clone, state)


def _stand_in(layer: nn.Module, forward: Callable[..., State]) -> nn.Module:
    stand_in = shallow_copy(layer)
    vars(stand_in)["forward"] = forward
    return stand_in


@functools.cache
def scaled_layer(model: LoopedOrdinaryModel, index: int, scale: float) -> nn.Module:
    layer = model.layer_list.layers[index]
    if scale != 1:
        layer = shallow_copy(layer)
        scale_updates(layer, model.layer_call, scale)
    return layer


class Replay:
    """`model` must visit each layer once. It keeps two states, whatever the number of plans."""

    def __init__(self, model: LoopedOrdinaryModel, step: Step) -> None:
        self._model, self._step = model, step
        self._prefix: tuple[int, State] = 0, None  # after so many layers of the unlooped model
        self._repeated: tuple[tuple[range, float], int, State] | None = None  # after so many passes

    def hidden_states(self, start: int, end: int, passes: int, scale: float) -> Tensor:
        """The model's output under a plan. It goes on from the plan before, where it can."""
        layers = range(start, end)
        if self._repeated and self._repeated[0] == (layers, scale) and self._repeated[1] <= passes:
            _, done, state = self._repeated
        else:
            done, state = 1, self._after_first(end)
        for _ in range(passes - done):
            state = self._after(state, layers, scale)
        self._repeated = (layers, scale), passes, state
        rest = range(end, self._model.plan.num_stored)
        return self._run(state, rest, [scaled_layer(self._model, index, 1) for index in rest])

    def _after_first(self, count: int) -> State:
        done, state = self._prefix if self._prefix[0] <= count else (0, None)
        if done < count:
            state = self._after(state, range(done, count), 1)
        self._prefix = count, state
        return state

    def _after(self, state: State, layers: range, scale: float) -> State:
        *visits, last = (scaled_layer(self._model, index, scale) for index in layers)
        kept = []

        def keep(*args: Any, **kwargs: Any) -> State:
            kept.append(last.forward(*args, **kwargs))
            return _copy(kept[0])  # the decoder goes on to its final norm

        self._run(state, layers, [*visits, _stand_in(last, keep)])
        return kept[0]

    def _run(self, state: State, layers: Sequence[int], visits: list[nn.Module]) -> Tensor:
        """The decoder's own `forward` runs the visits, so it gives each its usual arguments."""
        place = self._model.layer_list
        if state is not None:
            resume = _stand_in(place.layers[0], lambda *_, **__: _copy(state))
            layers, visits = [0, *layers], [resume, *visits]
        with (
            place.replaced(nn.ModuleList(visits), layers),
            override_forward_context(self._step.context),
        ):
            return self._model.forward(**_copy(self._step.inputs))
