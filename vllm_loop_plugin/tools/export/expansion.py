"""An ordinary checkpoint in which each visit of a plan is a layer of its own."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.checkpoint.headers import PLAIN_DTYPES, read_header, read_pickle
from vllm_loop_plugin.loop.export_format import without_loop
from vllm_loop_plugin.loop.plan import Plan, Visit
from vllm_loop_plugin.tools.export.exclusions import Renumbering
from vllm_loop_plugin.tools.export.folding import folded, scaled_parameters
from vllm_loop_plugin.tools.export.layer_rules import expanded_config, irregular_lists
from vllm_loop_plugin.tools.export.proof import kind_of, prove_same_layers
from vllm_loop_plugin.tools.export.skeleton import CannotExpandError, Skeleton
from vllm_loop_plugin.tools.folders.output import SHARD_BYTES, Output, is_finite
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.progress import Progress

_SMALLEST_SHARD = 1 << 25
_NUMBERED = re.compile(r"(.*?\.)(\d+)(\..*)")


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except CannotExpandError:
        raise
    except Exception as error:  # transformers has no one class for a model that it cannot run
        cause = f"{type(error).__name__}: {one_line(error, 300)}"
        raise CannotExpandError(f"a trial in transformers failed ({cause})") from None


class Expansion:
    """Building one refuses a plan that it cannot write exactly. It reads no weights."""

    def __init__(self, source: Source, plan: Plan) -> None:
        stored = without_loop(source.config)
        with _trying():
            skeleton = Skeleton(stored)
            self.config = expanded_config(stored, plan.visits)
            # The source's config may have named only the looped class.
            if not self.config.get("architectures"):
                self.config["architectures"] = [type(skeleton.model).__name__]
            prove_same_layers(skeleton, Skeleton(self.config), plan.visits)
            self.notes = [
                f"The layers' kinds do not follow the family's usual pattern, so a tool that "
                f"ignores `{key}` in config.json would run this model wrongly."
                for key in irregular_lists(self.config)
            ]
        self._visits = [step for step in plan.steps if isinstance(step, Visit)]
        self._files = {file: read_header(file) for file in source.weight_files}
        self._headers = {name: t for header in self._files.values() for name, t in header.items()}
        with _trying():
            loaded = skeleton.loaded_names(self._headers)
        prefixes = _layer_prefixes(loaded, skeleton.prefix)
        matches = filter(None, map(_NUMBERED.fullmatch, self._headers))
        self._in_layers = {match[0]: match for match in matches if match[1] in prefixes}
        self._copies = {
            layer: [i for i, visit in enumerate(self._visits) if visit.layer == layer]
            for layer in range(plan.num_stored)
        }
        # A checkpoint may hold the layers of an MTP draft, numbered after the model's own.
        for layer in {int(match[2]) for match in self._in_layers.values()} - self._copies.keys():
            self._copies[layer] = [layer + len(self._visits) - plan.num_stored]
        others = self._headers.keys() - self._in_layers.keys()
        # It takes config.json, or a quantizer's own file.
        self.renumbered = Renumbering({*prefixes, skeleton.prefix}, self._copies, others)
        self._offsets = self._scaled_tensors(skeleton, loaded)

    @property
    def size(self) -> int:
        return sum(t.nbytes * len(self._new_names(name)) for name, t in self._headers.items())

    def _scaled_tensors(self, skeleton: Skeleton, loaded: dict[str, str]) -> dict[str, int]:
        """The stored tensors that take a scale, each with the offset for `folded`."""
        layers = sorted({visit.layer for visit in self._visits if visit.scale != 1})
        stored_names = defaultdict(list)
        for name, parameter in loaded.items():
            stored_names[parameter].append(name)
        offsets: dict[str, int] = {}
        by_kind: dict[object, dict[str, int]] = {}
        with _trying():
            calls = skeleton.calls() if layers else []
            for index in layers:
                layer = skeleton.layers[index]
                if kind_of(layer) not in by_kind:
                    by_kind[kind_of(layer)] = scaled_parameters(layer, calls[index])
                for name, offset in by_kind[kind_of(layer)].items():
                    parameter = f"{skeleton.prefix}{index}.{name}"
                    parts = [self._headers[each] for each in stored_names[parameter]]
                    is_whole = sum(t.numel() for t in parts) == layer.get_parameter(name).numel()
                    if not (is_whole and all(t.dtype in PLAIN_DTYPES for t in parts)):
                        raise CannotExpandError(f"{parameter} is quantized, so it takes no scale")
                    offsets |= dict.fromkeys(stored_names[parameter], offset)
        return offsets

    def _new_names(self, name: str) -> dict[str, float]:
        """The copies of a stored tensor, each with the factor for its values."""
        if not (match := self._in_layers.get(name)):
            return {name: 1}
        return {
            f"{match[1]}{copy}{match[3]}": self._visits[copy].scale if name in self._offsets else 1
            for copy in self._copies[int(match[2])]
        }

    def write(self, output: Output, progress: Progress) -> None:
        # Half a shard waits to be written, which leaves room for the tensor that is being scaled.
        largest = max(file.stat().st_size for file in self._files)
        shard_bytes = min(max(largest // 2, _SMALLEST_SHARD), SHARD_BYTES)
        advance = progress.task("Copying out the layers", len(self._files))
        for file, header in self._files.items():
            read = _reader(file)
            for name in header:
                for new, scale in self._new_names(name).items():
                    output.end_shard_at(shard_bytes - header[name].nbytes)
                    output.add_unchecked({new: self._scaled(name, read(name), scale)})
            advance()

    def _scaled(self, name: str, tensor: Tensor, scale: float) -> Tensor:
        if scale != 1:
            tensor = folded(tensor, scale, self._offsets[name])
            if not is_finite(tensor):
                raise CannotExpandError(f"{name} times {scale:g} is not finite in {tensor.dtype}")
        return tensor


def _layer_prefixes(loaded: dict[str, str], prefix: str) -> set[str]:
    """What precedes a layer's number in the stored names, which transformers may have changed."""
    names = (name for name, parameter in loaded.items() if parameter.startswith(prefix))
    if prefixes := {match[1] for match in map(_NUMBERED.fullmatch, names) if match}:
        return prefixes
    raise CannotExpandError(f"transformers would load none of its tensors into {prefix[:-1]}")


def _reader(file: Path) -> Callable[[str], Tensor]:
    """Each call gives a tensor with memory of its own, as safetensors needs to write it."""
    if file.suffix == ".bin":
        tensors = read_pickle(file, "cpu")
        return lambda name: tensors[name].clone(memory_format=torch.contiguous_format)

    def read(name: str) -> Tensor:
        with safe_open(file, framework="pt") as opened:  # It is unmapped when the tensor is freed.
            return opened.get_tensor(name)

    return read
