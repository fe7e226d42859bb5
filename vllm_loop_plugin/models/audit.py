"""Accounts for every tensor of a checkpoint.

A model with a weight left out still writes fluent text, and vLLM's loader lets several such
faults pass: a missing matrix, a matrix that is too large, a bias with no place to go.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_loop_plugin.checkpoint.headers import Shape
from vllm_loop_plugin.models.manifest import needed_tensors

Weights = Iterable[tuple[str, torch.Tensor]]

_REMEDY = (
    "Check that config.json and --hf-overrides describe these weights, or download them again."
)
_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def _essentials(shape: Shape) -> list[int]:
    """vLLM takes a column of scales as a vector too, and stacked experts either way round."""
    sizes = [size for size in shape if size != 1]
    return sizes[:1] + sorted(sizes[1:])


class TensorAudit:
    def __init__(self, model: Any, decoder: Any, vllm_config: VllmConfig) -> None:
        self._needed = list(needed_tensors(model, vllm_config))
        self._shapes = {t.fused: t.fused_shape for t in self._needed if t.fused}
        self._shapes |= {t.name: t.shape for t in self._needed}
        self._is_quantized = vllm_config.quant_config is not None
        # Rotations at run time keep weights in modules that are made while loading.
        self._may_have_more = bool(getattr(vllm_config.quant_config, "transform_config", None))
        self._unused = model.unused_tensors
        self._remap = getattr(model, "maybe_remap_mistral", None)

        prefix = next(name for name, module in model.named_modules() if module is decoder)
        self._decoder = f"{prefix}."
        stored = range(vllm_config.model_config.hf_text_config.num_hidden_layers)
        visited = dict(decoder.layers.named_children())
        self._skipped = tuple(f"{prefix}.layers.{i}." for i in stored if str(i) not in visited)
        mappers = [getattr(model, "hf_to_vllm_mapper", None)]
        if self._is_quantized:
            mappers.append(vllm_config.quant_config.get_checkpoint_weight_mapper())
        self._renamers = [mapper.get_rename_mapper() for mapper in mappers if mapper is not None]

    def check_headers(self, shapes: dict[str, Shape]) -> None:
        """Find what can be found before any weight is read."""
        seen = {self._check(name, shape) for name, shape in shapes.items()}
        self._refuse_missing(seen, loaded=None)

    def load(
        self, load_weights: Callable[[Weights], set[str]], weights: Weights, complete: bool
    ) -> set[str]:
        """Run the stock `load_weights`, checking each tensor on its way."""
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
        if name in self._unused or renamed.startswith(self._skipped):
            return None
        if renamed in self._shapes:
            expected = self._shapes[renamed]
            if expected is not None and _essentials(expected) != _essentials(shape):
                raise ValueError(
                    f"Tensor {name} has shape {list(shape)}, but the config needs "
                    f"{list(expected or ())}. {_REMEDY}"
                )
            is_plain = not self._is_quantized or ".mhc_" in name
            if is_plain and tensor is not None and tensor.dtype not in _PLAIN_DTYPES:
                raise ValueError(
                    f"Tensor {name} is {tensor.dtype}, but is not quantized. {_REMEDY}"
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
            if not arrived:
                missing.append(
                    tensor.name.replace("language_model.model.", "model.language_model.")
                )
        if missing:
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            raise ValueError(f"The checkpoint lacks {', '.join(missing[:4])}{more}. {_REMEDY}")
