"""Finds the tensors that a load left unwritten, in any model and from any file format.

vLLM checks no quantized model, and takes a fused layer as loaded once any part of it is. Here the
start of each part is marked before the load, so no tensor's name has to be understood.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from vllm_loop_plugin.checkpoint.ledger import missing_tensors_error
from vllm_loop_plugin.checkpoint.names import (
    checkpoint_names,
    fused_parts,
    is_stored,
    part_of_shard,
)

# Floats are marked with NaN. Integers have no such value, and get a run that chance will not give.
_INTEGER_MARK = (113, 7, 91, 38, 126, 59, 20, 101)
_STORED_BUFFERS = (".layer_scalar",)  # Gemma 4's, which defaults to 1


def is_plugin_class(kind: type) -> bool:
    return kind.__module__.startswith("vllm_loop_plugin.")


def tower_prefixes(model: nn.Module) -> tuple[str, ...]:
    """The encoders that `--language-model-only` leaves out."""
    return tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))


def _first_row(tensor: Tensor) -> Tensor:
    """[1, at most 8 values]"""
    tensor = torch.atleast_1d(tensor)
    return tensor[(0,) * (tensor.dim() - 1)][None, : len(_INTEGER_MARK)]


def _first_value(tensor: Tensor) -> Tensor:
    """A layer that is fused on disk has one scale, and fills only the first of its shards'."""
    return _first_row(tensor)[:, : 1 if tensor.is_floating_point() else None]


def _row_of_each_expert(row: int, tensor: Tensor) -> Tensor:
    rows = tensor[:, row] if tensor.dim() == 3 else tensor.view(len(tensor), -1)
    return rows[:, : 1 if tensor.is_floating_point() else len(_INTEGER_MARK)]


def _row_of_shard(dim: int, row: int, tensor: Tensor) -> Tensor:
    return _first_row(tensor.select(dim, row))


class _Mark(NamedTuple):
    name: str  # of the checkpoint's tensor, with the model's prefixes
    parameter: nn.Parameter
    place: Callable[[Tensor], Tensor]  # gives a view, with a row for each tensor that must arrive

    def view(self) -> Tensor:
        return self.place(self.parameter.data)

    def value(self) -> Tensor:
        view = self.view()
        mark = (torch.nan,) if view.is_floating_point() else _INTEGER_MARK
        return torch.tensor(mark, device=view.device).to(view.dtype)

    def is_intact(self) -> bool:
        view = self.view()
        is_mark = view.float().isnan() if view.is_floating_point() else view == self.value()
        return bool(is_mark.all(-1).any())


def _is_the_models_own(module: nn.Module, leaf: str) -> bool:
    """Not made by a quantization method: a norm's weight, or the bias that a router carries."""
    method = getattr(module, "quant_method", None)
    if method is None or leaf == "e_score_correction_bias":
        return True
    is_dense_linear = isinstance(method, UnquantizedLinearMethod)
    return is_dense_linear and leaf not in ("weight", "bias")


def _marks_of(model: Any, name: str, parameter: Any) -> Iterator[_Mark]:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    method = getattr(module, "quant_method", None)
    if _is_the_models_own(module, leaf):
        yield _Mark(name, parameter, _first_value)
    elif is_plugin_class(type(method)):  # its loader checks each tensor
        return
    elif isinstance(module, RoutedExperts):
        stack, _, kind = leaf.partition("_")
        if is_stored(module, kind):
            has_halves = stack == "w13" and parameter.dim() == 3
            for row in (0, parameter.shape[1] // 2) if has_halves else (0,):
                yield _Mark(name, parameter, functools.partial(_row_of_each_expert, row))
    elif not is_stored(module, leaf):
        return
    elif isinstance(module, LinearBase) and getattr(parameter, "output_dim", None) is not None:
        dim, sizes = parameter.output_dim, module.output_partition_sizes
        parts = fused_parts(path, getattr(model, "packed_modules_mapping", {}))
        for shard, start in enumerate(itertools.accumulate([0, *sizes[:-1]])):
            part = parts[part_of_shard(shard, len(sizes), len(parts))]
            row = parameter.shape[dim] * start // sum(sizes)  # rows may be packed
            place = functools.partial(_row_of_shard, dim, row)
            yield _Mark(f"{part}.{leaf}", parameter, place)
    else:
        yield _Mark(name, parameter, _first_value)


def _can_mark(mark: _Mark) -> bool:
    view = mark.view()
    has_room = view.dtype != torch.bool and view.shape[-1] == len(_INTEGER_MARK)
    return view.is_floating_point() or has_room


def _missing_buffers(model: Any, loaded: Collection[str]) -> list[str]:
    """Most buffers are constants. One is a weight if another layer's arrived, or by its name."""

    def in_any_layer(name: str) -> str:
        return re.sub(r"\.\d+\.", "..", name)

    arrived = set(map(in_any_layer, loaded))
    return [
        name
        for name, buffer in model.named_buffers()
        if name not in loaded and not buffer.is_meta
        if in_any_layer(name) in arrived or name.endswith(_STORED_BUFFERS)
    ]


class Arrivals:
    """Make it just before the load."""

    def __init__(self, model: Any) -> None:
        self._model = model
        marks = (
            mark
            for name, parameter in model.named_parameters()
            # A layer that is quantized while it loads has no memory yet.
            if parameter.numel() and not parameter.is_meta and type(parameter.data) is Tensor
            for mark in _marks_of(model, name, parameter)
        )
        self._marks = list(filter(_can_mark, marks))
        self._shapes = [mark.parameter.shape for mark in self._marks]
        self._initial = [mark.view().clone() for mark in self._marks]
        for mark in self._marks:
            mark.view().copy_(mark.value())

    def has_arrived(self, parameter: Tensor) -> bool:
        return not any(mark.is_intact() for mark in self._marks if mark.parameter is parameter)

    def refuse_missing(self, loaded: Collection[str] | None) -> None:
        """`loaded` is what the model's `load_weights` returned."""
        owners = {id(p): name for name, p in self._model.named_parameters()}
        missing = [] if loaded is None else _missing_buffers(self._model, loaded)
        for mark, shape, initial in zip(self._marks, self._shapes, self._initial, strict=True):
            name = owners.get(id(mark.parameter))
            if name is None or mark.parameter.shape != shape or not mark.is_intact():
                continue  # written, or replaced by the loader
            path, _, leaf = name.rpartition(".")
            if name in (loaded or ()) and _is_the_models_own(self._model.get_submodule(path), leaf):
                mark.view().copy_(initial)  # a constant, which the model reports as loaded
            else:
                missing.append(mark.name)
        if missing:
            mappers = list(filter(None, [getattr(self._model, "hf_to_vllm_mapper", None)]))
            raise missing_tensors_error(
                missing,
                lambda name: checkpoint_names(name, mappers)[-1],
                tower_prefixes(self._model),
            )
