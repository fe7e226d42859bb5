"""Finds the parameters that take a visit's scale, by trying them, and multiplies them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from vllm_loop_plugin.loop.scaling import LayerCall, branch_ends
from vllm_loop_plugin.tools.export.skeleton import CannotExpandError

_CHUNK = 1 << 20  # values that are widened at a time


def scaled_parameters(layer: nn.Module, call: LayerCall) -> dict[str, int]:
    """Each with its offset: the output is proportional to `parameter + offset`."""
    found: dict[str, int] = {}
    for name, (args, kwargs) in _calls_of_branch_ends(layer, call).items():
        end = _End(getattr(layer, name), args, kwargs)
        # Gemma's norms multiply by 1 + weight.
        offsets = end.last_factors(0) or end.last_factors(1)
        if not offsets:
            raise CannotExpandError(f"no weights of {name} can take a scale")
        found |= {f"{name}.{parameter}": offset for parameter, offset in offsets.items()}
    return found


def folded(tensor: Tensor, scale: float, offset: int) -> Tensor:
    """With an offset the result is FP32, since 16 bits near -1 would lose most of a small scale."""
    result = torch.empty(tensor.shape, dtype=torch.float32 if offset else tensor.dtype)
    for new, old in zip(result.view(-1).split(_CHUNK), tensor.flatten().split(_CHUNK), strict=True):
        new.copy_((old.float() + offset) * scale - offset)
    return result


def _calls_of_branch_ends(layer: nn.Module, call: LayerCall) -> dict[str, Any]:
    calls: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for name in branch_ends(layer, call):

            def record(_: nn.Module, *arguments: Any, name: str = name) -> None:
                calls[name] = arguments

            hook = getattr(layer, name).register_forward_pre_hook(record, with_kwargs=True)
            stack.enter_context(hook)
        layer(*call.args, **call.kwargs)
    return calls


class _Uses(TorchFunctionMode):
    """Records the arguments of PyTorch's functions, in the order of their last use."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: dict[int, None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # Asking for a weight's dtype is no use of it.
            for value in tree_leaves((args, kwargs)):
                self.ids[id(value)] = self.ids.pop(id(value), None)
        return result


class _End:
    """A module whose output a layer adds to the residual."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._module, self._args, self._kwargs = module, args, kwargs
        self._parameters = dict(module.named_parameters())

    def last_factors(self, weight_offset: int) -> dict[str, int]:
        """Goes back from the output, and zeroes each parameter in which the rest is linear.

        When nothing is left of the output, these parameters together scale it.
        """
        with _Uses() as uses:
            whole = rest = self._output({})
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        offsets: dict[str, int] = {}
        for name in filter(None, map(names.get, reversed(uses.ids))):
            offset = weight_offset * (name == "weight")
            zeroed = {each: (0.0, its) for each, its in offsets.items()}
            none, half = (self._output(zeroed | {name: (s, offset)}) for s in (0.0, 0.5))
            if _is_tiny(none - rest, whole) or not _is_tiny(none + rest - 2 * half, rest - none):
                continue
            offsets[name], rest = offset, none
            if _is_tiny(rest, whole):
                scaled = self._output({each: (0.3, its) for each, its in offsets.items()})
                # A list of experts has some that these few tokens did not reach.
                unused = self._parameters.keys() - set(map(names.get, uses.ids))
                return offsets if _is_tiny(scaled - 0.3 * whole, whole) and not unused else {}
        return {}

    def _output(self, changes: Mapping[str, tuple[float, int]]) -> Tensor:
        with self._changed(changes):
            return tree_leaves(self._module(*self._args, **self._kwargs))[0]

    @contextlib.contextmanager
    def _changed(self, changes: Mapping[str, tuple[float, int]]) -> Iterator[None]:
        """A made-up parameter's rows overlap, so this works on the values that they share."""
        with contextlib.ExitStack() as stack:
            for name, (scale, offset) in changes.items():
                parameter = self._parameters[name]
                values = parameter.as_strided([sum(parameter.shape)], [1])
                stack.callback(values.copy_, values.clone())
                values.copy_(folded(values, scale, offset))
            yield


def _is_tiny(error: Tensor, size: Tensor) -> bool:
    return bool(error.norm() <= 1e-4 * size.norm())
