"""Accounts for every tensor of a checkpoint.

A model with a weight left out still writes fluent text, and vLLM's loader lets several such
faults pass: a missing matrix, a matrix that is too large, a bias with no place to go.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_loop_plugin.checkpoint.arrivals import tower_prefixes
from vllm_loop_plugin.checkpoint.ledger import REMEDY, Ledger, Shape, Weights
from vllm_loop_plugin.checkpoint.manifest import needed_tensors
from vllm_loop_plugin.checkpoint.names import checkpoint_names
from vllm_loop_plugin.checkpoint.reader import MISTRAL, Checkpoint


class TensorAudit:
    """`mapper` gives tensors the model's names, of which the two others are prefixes.

    Below `decoder` no weight may be left over. Those below `unused` are dropped.
    """

    def __init__(
        self, model: Any, vllm_config: VllmConfig, mapper: Any, decoder: str, unused: Iterable[str]
    ) -> None:
        is_quantized = vllm_config.quant_config is not None
        # Rotations at run time keep weights in modules that are made while loading.
        may_have_more = bool(getattr(vllm_config.quant_config, "transform_config", None))
        needed = needed_tensors(model, vllm_config)
        self._ledger = Ledger(needed, decoder, is_quantized, may_have_more)
        self._unused, self._towers = tuple(unused), tower_prefixes(model)
        self._awaits_checkpoint = vllm_config.load_config.load_format != "dummy"
        self._remap = getattr(model, "maybe_remap_mistral", None)
        mappers = [mapper]
        if is_quantized:
            mappers.append(vllm_config.quant_config.get_checkpoint_weight_mapper())
        self._renamers = [each.get_rename_mapper() for each in mappers if each is not None]

    def check_files(self, vllm_config: VllmConfig) -> None:
        """Find what a local folder shows before any weight is read."""
        stored = Checkpoint.of(vllm_config.model_config)
        load_format = vllm_config.load_config.load_format
        # vLLM prefers Mistral's own files, and torchao rebuilds each matrix from several tensors.
        if (
            not stored.is_local
            or load_format not in ("auto", "hf", "safetensors")
            or stored.weight_files([MISTRAL])
            or vllm_config.model_config.quantization == "torchao"
        ):
            return
        headers = stored.headers(stored.weight_files())
        seen = {self._check(name, tuple(header.shape)) for name, header in headers.items()}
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
            message = f"Tensor {current} does not fit the model: {cause}. {REMEDY}"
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
        self._ledger.check(name, renamed, shape, tensor)
        return renamed

    def _refuse_missing(self, seen: set[str | None], loaded: set[str] | None) -> None:
        self._ledger.refuse_missing(
            seen, loaded, lambda name: checkpoint_names(name, self._renamers)[-1], self._towers
        )
