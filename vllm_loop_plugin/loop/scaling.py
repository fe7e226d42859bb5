"""Scales what a visit's sublayers add to the residual, and leaves the shared weights as they are.

The module to scale is each one whose output is added: an attention or an MLP in a Llama, but the
norm after it in a Gemma. A trial finds them by what the layer does, whatever their names.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_loop_plugin.loop.decoder import names_in_forward

_ENTRIES = ("__call__", "forward_cuda")  # the methods by which a layer runs a sublayer
_STREAM = ("", "")  # the layer's input, in place of a module and its method


class LayerCall(NamedTuple):
    """The arguments that a decoder gives a layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    stream: Sequence[Tensor]  # those of them that the layer before returned


class CannotScaleError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"This model's visits cannot be scaled: {reason}. Remove the scale.")


def scale_updates(visit: Any, call: LayerCall, factor: float, *, has_lora: bool = False) -> None:
    """Changes only the object `visit`, which may be a shallow copy of a layer."""
    if hasattr(visit, "update_scale"):  # a layer of the plugin's own, whose kernels apply it
        visit.update_scale *= factor
        return
    for name, entry in branch_ends(visit, call).items():
        module = getattr(visit, name)
        if has_lora and hasattr(module, "quant_method"):
            raise CannotScaleError(f"with --enable-lora, an adapter would replace {name}")
        # A subclass instance that shares all of the module's state. As a plain attribute it
        # shadows the submodule in `forward`, while `named_modules` still lists the original.
        view: Any = object.__new__(_scaled_class(module.__class__, entry, factor))
        view.__dict__ = module.__dict__
        vars(visit)[name] = view


@functools.cache
def _scaled_class(module_class: type, entry: str, factor: float) -> type:
    unscaled = getattr(module_class, entry)

    def scaled(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = unscaled(module, *args, **kwargs)
        if result is None:
            kwargs["output"].mul_(factor)
            return None
        if isinstance(result, tuple):  # a bias that the layer is to add may follow the output
            return tuple(None if each is None else each * factor for each in result)
        return result * factor

    return type(module_class.__name__, (module_class,), {"__module__": __name__, entry: scaled})


def branch_ends(layer: nn.Module, call: LayerCall) -> dict[str, str]:
    """Names each module whose output the layer adds to the residual, and the method that gives it.

    It needs no weights.
    """
    sublayers = {name: each for name, each in layer.named_children() if _is_sublayer(each)}
    _refuse_other_paths(layer, sublayers)
    # A layer does not say which of its sublayers return a pair.
    for is_pair in itertools.product((False, True), repeat=len(sublayers)):
        pairs = set(itertools.compress(sublayers, is_pair))
        try:
            sources, shares = _Trial(layer, call, pairs, size=1).run()
            # With larger inputs, a path that is not linear gives other shares.
            _, again = _Trial(layer, call, pairs, size=3).run()
        except Exception:  # a wrong guess can cause any error
            continue
        added = {source for source, share in zip(sources, shares, strict=True) if share}
        others = {source for source, share in zip(sources, shares, strict=True) if not share}
        ends = added - {_STREAM}
        if _STREAM in added and ends and not ends & others and torch.allclose(shares, again):
            return dict(ends)
    raise CannotScaleError("its layers do not just add their sublayers' outputs to a residual")


def _refuse_other_paths(layer: nn.Module, sublayers: dict[str, nn.Module]) -> None:
    """A layer may go around a sublayer's `forward` in only some steps, which a trial would miss."""
    named = names_in_forward(type(layer)) - {"forward", *_ENTRIES, *vars(layer)["_modules"]}
    for name, module in sublayers.items():
        for part in sorted(named):
            found = getattr(module, part, None)
            is_method = inspect.ismethod(found) and not hasattr(nn.Module, part)
            if is_method or isinstance(found, RowParallelLinear):
                raise CannotScaleError(f"its layers use {name}.{part}, and may go around {name}")


def _is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def _is_sublayer(module: nn.Module) -> bool:
    return not _is_norm(module) and next(module.parameters(), None) is not None


def _filled(like: Tensor, value: float) -> Tensor:
    """It has values also under `inspect`, which puts `zeros` and `ones` on the meta device."""
    return torch.full(like.shape, value, dtype=torch.float32, device="cpu")


class _Trial:
    """Runs a layer on stand-ins. Each input, and each output of theirs, has a column of its own.

    So the layer's output shows which of them it is the sum of.
    """

    def __init__(self, layer: nn.Module, call: LayerCall, pairs: set[str], size: float) -> None:
        self._call, self._pairs, self._size = call, pairs, size
        self._sources: list[tuple[str, str]] = []  # of each column
        self._layer = copy.copy(layer)
        modules = {name: self._stand_in(name, each) for name, each in layer.named_children()}
        own = itertools.chain(
            layer.named_parameters(recurse=False), layer.named_buffers(recurse=False)
        )
        ones = {name: _filled(tensor, 1) for name, tensor in own}
        vars(self._layer).update(modules | ones)

    def run(self) -> tuple[list[tuple[str, str]], Tensor]:
        """Each column's source, and its factor in the output."""
        stream = {id(tensor): self._marked(*_STREAM) for tensor in self._call.stream}
        args, kwargs = tree_map_only(Tensor, lambda x: stream.get(id(x), x), self._call[:2])
        outputs = [x for x in tree_leaves(self._layer.forward(*args, **kwargs)) if x is not None]
        total = torch.stack([x.flatten(0, -2)[0] for x in outputs]).sum(0)
        return self._sources, total[: len(self._sources)] / self._size

    def _marked(self, name: str, entry: str = "__call__") -> Tensor:
        tensor = _filled(self._call.stream[0], 0)
        tensor[..., len(self._sources)] = self._size
        self._sources.append((name, entry))
        return tensor

    def _stand_in(self, name: str, module: nn.Module) -> nn.Module:
        def norm(x: Tensor, residual: Tensor | None = None) -> Any:
            return self._marked(name) if residual is None else (self._marked(name), x + residual)

        def fused_norm(x: Tensor, residual: Tensor, *_: Any, **__: Any) -> Any:
            return None, *norm(x, residual)  # Qwen3.5's, with no quantized copy

        def sublayer(entry: str, *_: Any, output: Tensor | None = None, **__: Any) -> Any:
            result = self._marked(name, entry)
            if output is not None:
                output.copy_(result)
                return None
            return (result, None) if name in self._pairs else result

        stand_in = copy.copy(module)
        if _is_norm(module):
            vars(stand_in).update(forward=norm, forward_fused=fused_norm)
        elif _is_sublayer(module):
            entries = {entry: functools.partial(sublayer, entry) for entry in _ENTRIES}
            stand_in.__class__ = type("StandIn", (module.__class__,), entries | {"forward": None})
            # A direct call of `forward` would not be scaled, so it must fail the trial.
            vars(stand_in).pop("forward", None)
        return stand_in
