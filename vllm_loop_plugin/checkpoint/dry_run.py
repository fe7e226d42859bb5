"""Lets weight loaders run on meta tensors, which have a shape and a dtype but no values."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Loaders check values with `if bad.any()` or `if not good.all()`. These answers pass both.
_ANSWERS = {"any": False, "__bool__": False, "all": True, "equal": True, "allclose": True}
_WRITERS = ("copy_", "fill_", "__setitem__")
# The views that a dry run has written to: by their storage, then by their first byte.
writes: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)


class DryRun(TorchFunctionMode):
    """Allocates on the meta device, lets every check of values pass, and records each write."""

    is_active = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("empty", "zeros", "ones"):  # Some layers name a device for their parameters.
            kwargs = kwargs | {"device": "meta"}
        elif name in _ANSWERS and args[0].is_meta:
            return _ANSWERS[name]
        elif name in ("item", "tolist") and args[0].is_meta:
            return func(torch.ones_like(args[0], device="cpu"))
        elif name == "cpu" and args[0].is_meta:  # as before `item`
            return args[0]
        elif name in _WRITERS:
            view = args[0][args[1]] if name == "__setitem__" else args[0]
            writes[view.untyped_storage()][view.storage_offset() * view.itemsize] = view
        return func(*args, **kwargs)


def was_written(tensor: Tensor) -> bool:
    """Whether a dry run has written the first element of a meta tensor."""
    views, byte = writes[tensor.untyped_storage()], tensor.storage_offset() * tensor.itemsize
    return byte in views or any(_contains(view, byte) for view in views.values())


def _contains(view: Tensor, byte: Any) -> bool:
    rest = byte // view.itemsize - view.storage_offset()
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True), reverse=True):
        if rest > 0 and stride:
            rest -= stride * min(rest // stride, size - 1)
    return rest == 0
