"""Recognizes, by what it does, a model that would be wrong with its layers in another order."""

import contextlib
import copy
import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.loop.decoder import (
    CannotLoopError,
    LayerList,
    cache_holders,
    names_in_forward,
)
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.loop.scaling import LayerCall

_TOKENS = 7  # no layer returns so many values, so a tensor cannot be unpacked in their place
_MOST_OUTPUTS = 5


def refuse_obstacles(model: Any, place: LayerList, vllm_config: VllmConfig) -> LayerCall:
    """Returns how the decoder calls a layer. Call it before the plan is applied.

    It computes nothing in a layer, and needs no weights.
    """
    reason = (
        _shared_state(place.layers)
        or use_of_own_number(place.layers, model.plan, vllm_config.model_config.dtype)
        or _path_around_the_list(model)
    )
    if reason:
        raise CannotLoopError(reason)
    return _call_at_any_position(model, place, vllm_config)


def _shared_state(layers: nn.ModuleList) -> str | None:
    holders = [holder for layer in layers for holder in cache_holders(layer)]
    if any(getattr(holder, "kv_sharing_target_layer_name", None) for holder in holders):
        return "some of its layers read another layer's KV cache"
    if any(getattr(module, "skip_topk", False) for module in layers.modules()):
        return "some of its layers attend to the tokens that another layer's indexer chose"
    owners = {id(p): layer for layer in layers for p in layer.parameters()}
    for layer in layers:
        if any(owners.get(id(p), layer) is not layer for p in _parameters_in_reach(layer)):
            return "some of its layers use another layer's weights"
    if not all(isinstance(holder, Attention | MLAAttention | MambaBase) for holder in holders):
        # The start's proof of the plan sees only the caches that vLLM's own layers look up.
        return "it has a kind of cache of its own, which the plugin cannot follow"
    return None


def _parameters_in_reach(layer: nn.Module) -> Iterator[nn.Parameter]:
    """Also those behind attributes that are not registered, as a link to the next norm may be."""
    yield from layer.parameters()
    for value in (value for module in layer.modules() for value in vars(module).values()):
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, nn.Module | nn.Parameter):
                yield from item.parameters() if isinstance(item, nn.Module) else (item,)


def use_of_own_number(layers: nn.ModuleList, plan: Plan, dtype: torch.dtype) -> str | None:
    """Looks for an integer that counts up through the layers, and that their `forward` reads."""
    numbers = defaultdict(list)
    for layer in layers:
        for name in names_in_forward(type(layer)) & vars(layer).keys():
            if type(vars(layer)[name]) is int:
                numbers[name].append(vars(layer)[name])
    if any(hasattr(layer, "routed_scaling_factor") for layer in layers):
        # DeepSeek reads it only in FP16, where layer 0 scales the residual down for all layers.
        is_first_once = plan.visits[0] == 0 and plan.visits.count(0) == 1
        if numbers.pop("layer_idx", None) and dtype == torch.float16 and not is_first_once:
            return "in FP16, though not with --dtype bfloat16, layer 0 must run first and only once"
    if any(len(set(values)) > 2 and values == sorted(values) for values in numbers.values()):
        return "its layers compute with their own number"
    return None


def _path_around_the_list(model: nn.Module) -> str | None:
    if any(hasattr(module, "specialized_decode") for module in model.modules()):
        return "it decodes on a hand-written path, which does not run its list of layers"
    return None


class _Call(NamedTuple):
    inputs: list[Any]
    outputs: list[Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _LastLayerReachedError(Exception):
    """Ends a trial pass, since the final norm has no weights yet."""


def _call_at_any_position(model: Any, place: LayerList, vllm_config: VllmConfig) -> LayerCall:
    """Has the decoder run a longer list, of stand-ins for one and the same layer.

    Each must get the outputs of the one before it, and otherwise the same arguments.
    """
    length = len(place.layers) + 3
    longest: list[_Call] = []
    error = None
    for num_outputs in range(_MOST_OUTPUTS + 1):  # the decoder does not say how many it expects
        calls, fault = _trial_pass(model, place, vllm_config, length, num_outputs)
        if len(calls) == length and _is_uniform(calls):
            return LayerCall(calls[1].args, calls[1].kwargs, calls[0].outputs)
        if len(calls) >= len(longest):
            longest, error = calls, fault
    if not longest:
        cause = f" ({one_line(error, 200)})" if error else ""
        raise CannotLoopError(f"a trial pass did not reach its layers{cause}")
    if len(longest) < length and not isinstance(error, IndexError | KeyError):
        raise CannotLoopError(
            "its decoder does not run its layers once each, in the order of their list"
        )
    raise CannotLoopError(
        "its layers get inputs that go by their number, such as embeddings or image features"
    )


def _is_uniform(calls: list[_Call]) -> bool:
    handed_on = [_handed_on(before, call) for before, call in pairwise(calls)]
    if not handed_on[0] or any(places != handed_on[0] for places in handed_on):
        return False
    # The first and the last layer may get other arguments, as they would in any order.
    others = [[x for i, x in enumerate(c.inputs) if i not in handed_on[0]] for c in calls[1:-1]]
    return all(
        len(each) == len(others[0]) and all(map(_is_same, each, others[0])) for each in others
    )


def _handed_on(before: _Call, call: _Call) -> set[int]:
    """The places of the inputs that are the previous layer's outputs, with nothing added."""
    unchanged = {id(output) for output in before.outputs if output._version == 0}
    return {place for place, value in enumerate(call.inputs) if id(value) in unchanged}


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, int | float | str) and one == other)


def _trial_pass(
    model: Any, place: LayerList, vllm_config: VllmConfig, length: int, num_outputs: int
) -> tuple[list[_Call], Exception | None]:
    """Each stand-in returns a tuple of so many tensors, or for 0 a bare tensor."""
    kinds = {type(layer) for layer in place.layers} - {PPMissingLayer}
    calls: list[_Call] = []
    unread = set.intersection(*(_unread_arguments(kind) for kind in kinds))

    def record(*args: Any, **kwargs: Any) -> Any:
        inputs = tree_leaves((args, {k: v for k, v in kwargs.items() if k not in unread}))
        hidden = next(x for x in inputs if isinstance(x, Tensor) and x.is_floating_point())
        outputs = [torch.zeros_like(hidden) for _ in range(num_outputs or 1)]
        calls.append(_Call(inputs, outputs, args, kwargs))
        if len(calls) == length:
            raise _LastLayerReachedError
        return tuple(calls[-1].outputs) if num_outputs else calls[-1].outputs[0]

    index = next(i for i, layer in enumerate(place.layers) if cache_holders(layer))
    stand_in = copy.copy(place.layers[index])
    vars(stand_in).update(forward=record, _forward_pre_hooks={})
    with (
        place.replaced(nn.ModuleList([stand_in] * length), [index] * length),
        _linear_layers_returning_zeros(model),
        set_forward_context(None, vllm_config, skip_compiled=True),
        torch.inference_mode(False),  # in which tensors do not count their changes
        torch.no_grad(),
    ):
        try:
            model.forward(**_trial_inputs(model, vllm_config))
        except Exception as error:  # a wrong number of outputs can cause any error
            return calls, error
    return calls, None


def _unread_arguments(layer_class: Any) -> set[str]:
    """The arguments that a layer's `forward` takes, and never uses."""
    forward = inspect.unwrap(layer_class.forward)
    used = tree_leaves([instruction.argval for instruction in dis.get_instructions(forward)])
    return inspect.signature(forward).parameters.keys() - {x for x in used if isinstance(x, str)}


@contextlib.contextmanager
def _linear_layers_returning_zeros(model: nn.Module) -> Iterator[None]:
    """A decoder may project its input, but no kernel can read weights before they are packed."""

    def zeros(layer: Any, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x.new_zeros(*x.shape[:-1], sum(layer.output_partition_sizes))

    method = SimpleNamespace(apply=zeros)
    with contextlib.ExitStack() as stack:
        for layer in (module for module in model.modules() if isinstance(module, LinearBase)):
            stack.enter_context(mock.patch.dict(vars(layer), quant_method=method))
        yield


def _trial_inputs(model: Any, vllm_config: VllmConfig) -> dict[str, Any]:
    config, device = vllm_config.model_config, vllm_config.device_config.device
    ids = torch.zeros(_TOKENS, dtype=torch.long, device=device)
    size, received = config.get_inputs_embeds_size(), None
    if not get_pp_group().is_first_rank:
        received = model.make_empty_intermediate_tensors(_TOKENS, config.dtype, device)
    return {
        "input_ids": ids,
        "positions": ids.repeat(3, 1) if config.uses_mrope else ids,
        "intermediate_tensors": received,
        "inputs_embeds": torch.zeros(_TOKENS, size, dtype=config.dtype, device=device),
    }
