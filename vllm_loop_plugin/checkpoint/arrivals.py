"""Finds the tensors that a load left unwritten, in any model and from any file format.

vLLM does not check quantized models, and counts a fused layer as loaded once any shard is. So we
write a marker at the start of each shard before the load, and look for markers that survive it.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from vllm_loop_plugin.checkpoint import dry_run
from vllm_loop_plugin.checkpoint.diagnose import MISMATCH_REMEDY
from vllm_loop_plugin.checkpoint.names import (
    checkpoint_names,
    fused_parts,
    is_stored,
    part_of_shard,
)

# Floats are marked with NaN. Integers have no NaN, and get a sequence that is unlikely to occur.
_INTEGER_MARK = (113, 7, 91, 38, 126, 59, 20, 101)
_STORED_BUFFERS = (".layer_scalar",)  # Gemma 4's, which defaults to 1


def is_plugin_class(kind: type) -> bool:
    return kind.__module__.startswith("vllm_loop_plugin.")


def tower_prefixes(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of the encoders that `--language-model-only` leaves out."""
    return tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))


def missing_tensors_error(
    names: Mapping[str, str | None], mappers: list[Any], towers: tuple[str, ...]
) -> Any:
    """`names` are the model's, each with the checkpoint's spelling if the caller knows it."""
    spelt = (known or checkpoint_names(name, mappers)[-1] for name, known in names.items())
    stored = list(dict.fromkeys(spelt))
    listed = ", ".join(stored[:4]) + (f" and {len(stored) - 4} more" if len(stored) > 4 else "")
    lacks_only_towers = all(name.startswith(towers) for name in names)
    hint = " To serve text alone, pass --language-model-only." if lacks_only_towers else ""
    return ValueError(f"The checkpoint lacks {listed}. {MISMATCH_REMEDY}{hint}")


def _first_row(tensor: Tensor) -> Tensor:
    """A view of the first values, of shape [1, at most 8]."""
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
    place: Callable[[Tensor], Tensor]  # returns a view with a row for each expected tensor

    def view(self) -> Tensor:
        return self.place(self.parameter.data)

    def value(self) -> Tensor:
        view = self.view()
        mark = (torch.nan,) if view.is_floating_point() else _INTEGER_MARK
        return torch.tensor(mark, device=view.device).to(view.dtype)

    def is_intact(self) -> bool:
        view = self.view()
        if view.is_meta:
            return not all(map(dry_run.was_written, view))
        is_mark = view.float().isnan() if view.is_floating_point() else view == self.value()
        return bool(is_mark.all(-1).any())


def _is_the_models_own(module: nn.Module, leaf: str) -> bool:
    """Whether the model created a parameter, such as a norm's, and no quantization method did."""
    method = getattr(module, "quant_method", None)
    if method is None or leaf == "e_score_correction_bias":
        return True
    is_unquantized_linear = isinstance(method, UnquantizedLinearMethod)
    return is_unquantized_linear and leaf not in ("weight", "bias")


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


def _will_load(tensor: Tensor) -> bool:
    """A real start leaves on the meta device what it skips, and what it quantizes on the way."""
    return dry_run.DryRun.is_active or not tensor.is_meta


def _can_mark(mark: _Mark) -> bool:
    view = mark.view()
    has_room = view.dtype != torch.bool and view.shape[-1] == len(_INTEGER_MARK)
    return view.is_floating_point() or has_room


def _missing_buffers(model: Any, loaded: Collection[str]) -> list[str]:
    """Most buffers are constants. One is expected if it is known, or another layer loaded it."""

    def in_any_layer(name: str) -> str:
        return re.sub(r"\.\d+\.", "..", name)

    arrived = set(map(in_any_layer, loaded))
    return [
        name
        for name, buffer in model.named_buffers()
        if name not in loaded and _will_load(buffer)
        if in_any_layer(name) in arrived or name.endswith(_STORED_BUFFERS)
    ]


class Arrivals:
    """Writes the markers, so create it just before the load."""

    def __init__(self, model: Any) -> None:
        self._model = model
        marks = (
            mark
            for name, parameter in model.named_parameters()
            if parameter.numel() and _will_load(parameter) and type(parameter.data) is Tensor
            for mark in _marks_of(model, name, parameter)
        )
        self._marks = list(filter(_can_mark, marks))
        self._shapes = [mark.parameter.shape for mark in self._marks]
        self._initial = [mark.view().clone() for mark in self._marks]
        for mark in self._marks:
            mark.view().copy_(mark.value())
        dry_run.writes.clear()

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
            towers = tower_prefixes(self._model)
            raise missing_tensors_error(dict.fromkeys(missing), mappers, towers)
