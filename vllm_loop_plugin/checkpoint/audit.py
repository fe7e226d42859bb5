"""Accounts for every tensor of a checkpoint as a model loads it.

A model with a weight left out still writes fluent text, and vLLM's loader lets several such
faults pass: a missing matrix, a matrix that is too large, a bias with no place to go.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig

from vllm_loop_plugin.checkpoint.arrivals import missing_tensors_error, tower_prefixes
from vllm_loop_plugin.checkpoint.diagnose import MISMATCH_REMEDY
from vllm_loop_plugin.checkpoint.headers import PLAIN_DTYPES, Weights
from vllm_loop_plugin.checkpoint.manifest import ExpectedTensor, expected_tensors

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert


def _comparable(shape: Iterable[int]) -> list[int]:
    """vLLM also accepts a column of scales as a vector, and some matrices transposed."""
    return sorted(size for size in shape if size != 1)


def _layer_of(name: str) -> str:
    """The first number in a tensor's name, if any."""
    return next(iter(_NUMBER.findall(name)), "")


def _spell_like(examples: Mapping[str, str], tensor: ExpectedTensor) -> str | None:
    """A missing tensor's name in the checkpoint, going by that of another layer's."""
    for name in filter(None, (tensor.name, tensor.fused)):
        words = _NUMBER.split(examples.get(_NUMBER.sub("", name), ""))
        numbers = [*_NUMBER.findall(name), ""]
        if words != [""] and len(words) == len(numbers):
            return "".join(word + number for word, number in zip(words, numbers, strict=True))
    return None


class TensorAudit:
    """`mapper` renames checkpoint tensors to parameter names.

    `decoder` and `unused` are prefixes of those names: an unknown weight under `decoder` is an
    error, and tensors under `unused` are skipped. `meanings` explain an unknown weight by its name.
    """

    def __init__(
        self,
        model: Any,
        vllm_config: VllmConfig,
        mapper: Any,
        decoder: str,
        unused: Iterable[str],
        meanings: Mapping[str, str] | None = None,
    ) -> None:
        self._decoder, self._meanings = decoder, meanings or {}
        # A checkpoint that was saved without its LM head, as GPT-2's, lacks the first word.
        forms = (form for name in unused for form in (name, name.partition(".")[2]))
        self._unused = tuple(filter(None, forms))
        self._towers = tower_prefixes(model)
        self._quant_config = quant_config = vllm_config.quant_config
        self._expected = expected = list(expected_tensors(model, vllm_config))
        self._shapes = {t.fused: t.fused_shape for t in expected if t.fused}
        self._shapes |= {t.name: t.shape for t in expected}
        self._unquantized = {n for t in expected if t.is_unquantized for n in (t.name, t.fused)}
        first = {module: name for name, module in model.named_modules()}
        named = model.named_modules(remove_duplicate=False)
        self._aliases = {n: first[m] for n, m in named if n != first[m] and n.startswith(decoder)}
        self._awaits_checkpoint = vllm_config.load_config.load_format != "dummy"
        self._remap = getattr(model, "maybe_remap_mistral", None)
        mappers = [mapper, quant_config and quant_config.get_checkpoint_weight_mapper()]
        self._renamers = [each.get_rename_mapper() for each in mappers if each is not None]

    def load(self, load_weights: Callable[[Weights], set[str]], weights: Weights) -> set[str]:
        """Runs the upstream `load_weights`, and checks each tensor on its way."""
        # Only the first load must be complete. A trainer may update some of the weights later.
        must_be_complete, self._awaits_checkpoint = self._awaits_checkpoint, False
        seen: set[str] = set()
        examples: dict[str, str] = {}  # for each kind of tensor, its name in the checkpoint
        unexpected: dict[str, str] = {}  # each name's fault, unless the model's loader renames it
        current = None

        def checked() -> Weights:
            nonlocal current
            for name, tensor in weights:
                renamed = self._remap(name, tensor.to("meta"))[0] if self._remap else name
                for renamer in self._renamers:
                    renamed = renamer.map_name(renamed)
                if not renamed.startswith(self._unused):
                    renamed = self._first_name(renamed)
                    self._check(name, renamed, tensor)
                    seen.add(renamed)
                    examples[_NUMBER.sub("", renamed)] = name
                    current = renamed, f"Tensor {name} (shape {list(tensor.shape)})"
                    if self._is_unexpected(renamed, tensor):
                        unexpected[renamed] = f"{current[1]} is unexpected"
                    yield name, tensor
                    current = None

        try:
            loaded = load_weights(checked())
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            cause = str(error).partition(". ")[0][:200] or type(error).__name__
            is_about_shapes = "shape" in cause or "size" in cause
            if current is None or (isinstance(error, RuntimeError) and not is_about_shapes):
                raise
            fault = unexpected.get(current[0], f"{current[1]} does not fit the model: {cause}")
            raise ValueError(f"{fault}. {MISMATCH_REMEDY}") from error
        filled = None if loaded is None else set(map(self._first_name, loaded))
        absent = self._absent(seen, filled)
        renamed_layers = self._layers_renamed_by_the_loader(absent, seen, filled)
        for name, fault in unexpected.items():
            if _layer_of(name) not in renamed_layers:
                raise ValueError(f"{fault}. {MISMATCH_REMEDY}")
        missing = [t for t in absent if _layer_of(t.name) not in renamed_layers]
        if must_be_complete and missing:
            names = {tensor.name: _spell_like(examples, tensor) for tensor in missing}
            raise missing_tensors_error(names, self._renamers, self._towers)
        return loaded

    def _first_name(self, name: str) -> str:
        """A module may have two names, as an MoE block's gate. The manifest has only the first."""
        path = name
        while path := path.rpartition(".")[0]:
            if path in self._aliases:
                return self._aliases[path] + name.removeprefix(path)
        return name

    def _check(self, name: str, renamed: str, tensor: Tensor) -> None:
        """`name` is the tensor's name in the checkpoint, and `renamed` its name in the model."""
        fault = None
        if renamed in self._shapes:
            expected = self._shapes[renamed]
            is_plain = self._quant_config is None or renamed in self._unquantized
            if expected is not None and _comparable(expected) != _comparable(tensor.shape):
                fault = f"has shape {list(tensor.shape)}, but the config needs {list(expected)}"
            elif is_plain and tensor.dtype not in PLAIN_DTYPES:
                fault = f"is {tensor.dtype}, but has no scale or is listed as not quantized"
        elif self._is_weight(renamed, tensor):
            what = next((text for part, text in self._meanings.items() if part in name), None)
            fault = what and f"(shape {list(tensor.shape)}) is {what}"
        if fault:
            raise ValueError(f"Tensor {name} {fault}. {MISMATCH_REMEDY}")

    def _is_weight(self, name: str, tensor: Tensor) -> bool:
        is_bias = name.endswith(".bias") and tensor.dim() == 1  # GPT-2 calls its causal mask so
        return name.startswith(self._decoder) and (is_bias or name.endswith(".weight"))

    def _is_unexpected(self, name: str, tensor: Tensor) -> bool:
        if name in self._shapes or not self._is_weight(name, tensor):
            return False
        # Some quantizers write a bias of zeros for layers that have none.
        is_quantized = self._quant_config is not None
        is_zero_bias = is_quantized and name.endswith(".bias") and not tensor.any()
        # Online rotations keep their weights in modules that are created during the load.
        return not (is_zero_bias or getattr(self._quant_config, "transform_config", None))

    def _absent(self, seen: set[str], loaded: Collection[str] | None) -> list[ExpectedTensor]:
        # Some models rename a whole part, such as a vision tower, without a mapper. For a part
        # where no name was recognized, we trust the names that `load_weights` returned.
        recognized = {t.name.partition(".")[0] for t in self._expected if t.name in seen}
        absent = []
        for tensor in self._expected:
            parameter = tensor.fused or tensor.name
            if tensor.name.partition(".")[0] in recognized:
                arrived = tensor.name in seen or parameter in seen
            else:
                arrived = loaded is None or parameter in loaded
            if not (arrived or tensor.is_optional):
                absent.append(tensor)
        return absent

    def _layers_renamed_by_the_loader(
        self, absent: list[ExpectedTensor], seen: set[str], loaded: Collection[str] | None
    ) -> set[str]:
        """The layers that got tensors under other names, from which the loader filled them.

        Many loaders rename or split tensors in their code. `Arrivals` still checks each shard.
        """
        unknown = set(map(_layer_of, seen - self._shapes.keys()))
        unfilled = {
            _layer_of(t.name) for t in absent if loaded is not None and t.parameter not in loaded
        }
        return unknown & {_layer_of(t.name) for t in absent} - unfilled
