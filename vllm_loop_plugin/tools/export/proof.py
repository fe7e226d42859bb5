"""Proves that each layer of an expanded model is the stored layer that it was copied from."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vllm_loop_plugin.tools.export.skeleton import CannotExpandError, Skeleton

_PLAIN = (bool, int, float, str, type(None))


def prove_same_layers(source: Skeleton, result: Skeleton, visits: Sequence[int]) -> None:
    counts = (len(source.layers), len(result.layers))
    old, new = (_facts(each.model, without=each.prefix) for each in (source, result))
    if difference := _difference(old, new, counts):
        raise CannotExpandError(f"outside the layers, {difference}")
    old_calls, new_calls = source.calls(), result.calls()
    trials = {}  # for each kind of layer, its visit whose number changes most
    for visit, layer in sorted(enumerate(visits), key=lambda pair: abs(pair[0] - pair[1])):
        old, new = _facts(source.layers[layer]), _facts(result.layers[visit])
        difference = _difference(old, new, counts, (layer, visit))
        if not (difference or _are_close(old_calls[layer], new_calls[visit], (layer, visit))):
            difference = "the decoder would give it other inputs"
        if difference:
            raise CannotExpandError(f"its config cannot put layer {layer} at {visit}: {difference}")
        trials[kind_of(source.layers[layer])] = visit, layer
    # A layer may also read its number, or the config, as it runs.
    for visit, layer in trials.values():
        args, kwargs, _ = old_calls[layer]
        expected = source.layers[layer](*args, **kwargs)
        args, kwargs, _ = new_calls[visit]
        if not _are_close(expected, result.layers[visit](*args, **kwargs)):
            raise CannotExpandError(f"layer {layer} computes something else as layer {visit}")


def kind_of(layer: nn.Module) -> tuple[tuple[str, type], ...]:
    return tuple((name, type(module)) for name, module in layer.named_modules())


def _facts(root: nn.Module, without: str = "\0") -> dict[str, Any]:
    """The class, the shapes and the plain attributes of each module."""
    facts: dict[str, Any] = {}
    for path, module in root.named_modules():
        if not path.startswith(without):
            own: dict[str, Any] = {"class": type(module).__name__}
            for tensors in (module.named_parameters, module.named_buffers):
                own |= {name: str(list(t.shape)) for name, t in tensors(recurse=False)}
            own |= {name: v for name, v in vars(module).items() if isinstance(v, _PLAIN)}
            facts |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
    return facts


def _difference(old: dict[str, Any], new: dict[str, Any], *renumbered: tuple[int, int]) -> str:
    """A value may change as one of the `renumbered` pairs does, if its name says that it counts."""
    for name in old | new:
        was, now = old.get(name), new.get(name)
        is_number = "layer" in name.rpartition(".")[2] or name.endswith("idx")
        if not _are_close(was, now, *renumbered * is_number):
            return f"{name} would be {now}, not {was}"
    return ""


def _are_close(old: Any, new: Any, *renumbered: Collection[int]) -> bool:
    def is_close(was: Any, now: Any) -> bool:
        if isinstance(was, Tensor) and isinstance(now, Tensor):
            return was.shape == now.shape and torch.allclose(was, now, rtol=1e-5, atol=1e-6)
        if isinstance(was, float) and isinstance(now, float):
            return math.isclose(was, now)
        if type(was) is int and (was, now) in renumbered:
            return True
        return type(was) is type(now) and (not isinstance(was, _PLAIN) or was == now)

    olds, news = tree_leaves(old), tree_leaves(new)
    return len(olds) == len(news) and all(map(is_close, olds, news))
