"""Accounts for every tensor of a checkpoint.

A model with a weight left out still writes fluent text, and vLLM's loader lets several such
faults pass: a missing matrix, a matrix that is too large, a bias with no place to go.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_loop_plugin.checkpoint.headers import Shape
from vllm_loop_plugin.models.manifest import PLAIN_DTYPES, needed_tensors
from vllm_loop_plugin.quantization.names import checkpoint_names

Weights = Iterable[tuple[str, torch.Tensor]]

_REMEDY = (
    "Check that config.json and --hf-overrides describe these weights, or download them again."
)


def _essentials(shape: Shape) -> list[int]:
    """vLLM takes a column of scales as a vector too, and stacked experts either way round."""
    sizes = [size for size in shape if size != 1]
    return sizes[:1] + sorted(sizes[1:])


class TensorAudit:
    """`mapper` gives tensors the model's names, of which the two others are prefixes.

    Below `decoder` no weight may be left over. Those below `unused` are dropped.
    """

    def __init__(
        self, model: Any, vllm_config: VllmConfig, mapper: Any, decoder: str, unused: Iterable[str]
    ) -> None:
        self._needed = list(needed_tensors(model, vllm_config))
        self._shapes = {t.fused: t.fused_shape for t in self._needed if t.fused}
        self._shapes |= {t.name: t.shape for t in self._needed}
        self._dense = {name for t in self._needed if t.is_dense for name in (t.name, t.fused)}
        self._is_quantized = vllm_config.quant_config is not None
        # Rotations at run time keep weights in modules that are made while loading.
        self._may_have_more = bool(getattr(vllm_config.quant_config, "transform_config", None))
        self._decoder, self._unused = decoder, tuple(unused)
        self._awaits_checkpoint = vllm_config.load_config.load_format != "dummy"
        self._remap = getattr(model, "maybe_remap_mistral", None)
        mappers = [mapper]
        if self._is_quantized:
            mappers.append(vllm_config.quant_config.get_checkpoint_weight_mapper())
        self._renamers = [each.get_rename_mapper() for each in mappers if each is not None]

    def check_headers(self, shapes: dict[str, Shape]) -> None:
        """Find what can be found before any weight is read."""
        seen = {self._check(name, shape) for name, shape in shapes.items()}
        self._refuse_missing(seen, loaded=None)

    def load(self, load_weights: Callable[[Weights], set[str]], weights: Weights) -> set[str]:
        """Run the stock `load_weights`, checking each tensor on its way."""
        # A trainer may update some of the weights later.
        complete, self._awaits_checkpoint = self._awaits_checkpoint, False
        seen: set[str | None] = set()
        current = None

        def checked() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal current
            for name, tensor in weights:
                renamed = self._check(name, tuple(tensor.shape), tensor)
                if renamed is not None:
                    seen.add(renamed)
                    current = f"{name} (shape {list(tensor.shape)})"
                    yield name, tensor
                    current = None

        try:
            loaded = load_weights(checked())
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            cause = str(error).partition(". ")[0][:200] or type(error).__name__
            is_about_shapes = "shape" in cause or "size" in cause
            if current is None or (isinstance(error, RuntimeError) and not is_about_shapes):
                raise
            message = f"Tensor {current} does not fit the model: {cause}. {_REMEDY}"
            raise ValueError(message) from error
        if complete:
            self._refuse_missing(seen, loaded)
        return loaded

    def _check(self, name: str, shape: Shape, tensor: torch.Tensor | None = None) -> str | None:
        """Returns the tensor's name in the model, or None if it is not to be loaded."""
        renamed = self._remap(name, torch.empty(shape, device="meta"))[0] if self._remap else name
        for renamer in self._renamers:
            renamed = renamer.map_name(renamed)
        if renamed.startswith(self._unused):
            return None
        if renamed in self._shapes:
            expected = self._shapes[renamed]
            if expected is not None and _essentials(expected) != _essentials(shape):
                raise ValueError(
                    f"Tensor {name} has shape {list(shape)}, but the config needs "
                    f"{list(expected or ())}. {_REMEDY}"
                )
            is_plain = not self._is_quantized or renamed in self._dense
            if is_plain and tensor is not None and tensor.dtype not in PLAIN_DTYPES:
                raise ValueError(
                    f"Tensor {name} is {tensor.dtype}, but has no scale or is listed as not "
                    f"quantized. {_REMEDY}"
                )
        elif renamed.startswith(self._decoder) and renamed.endswith((".weight", ".bias")):
            # Some quantizers write a bias of zeros for layers that have none.
            may_be_zeros = self._is_quantized and name.endswith(".bias")
            is_harmless = may_be_zeros and (tensor is None or not tensor.any())
            if ".mhc_" in name or not (is_harmless or self._may_have_more):
                what = "a router that mhc does not use" if ".mhc_" in name else "unexpected"
                raise ValueError(f"Tensor {name} (shape {list(shape)}) is {what}. {_REMEDY}")
        return renamed

    def _refuse_missing(self, seen: set[str | None], loaded: set[str] | None) -> None:
        # Some loaders rename a whole part of the model, say a tower, in a way of their own.
        # There we take their word for what arrived.
        recognized = {t.name.partition(".")[0] for t in self._needed if t.name in seen}
        missing = []
        for tensor in self._needed:
            parameter = tensor.fused or tensor.name
            if tensor.name.partition(".")[0] in recognized:
                arrived = tensor.name in seen or parameter in seen
            else:
                arrived = loaded is None or parameter in loaded
            if not (arrived or tensor.is_optional):
                missing.append(checkpoint_names(tensor.name, self._renamers)[-1])
        if missing:
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            raise ValueError(f"The checkpoint lacks {', '.join(missing[:4])}{more}. {_REMEDY}")
