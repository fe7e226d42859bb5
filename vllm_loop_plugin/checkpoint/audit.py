"""Accounts for every tensor of a checkpoint as a model loads it.

A model with a weight left out still writes fluent text, and vLLM's loader lets several such
faults pass: a missing matrix, a matrix that is too large, a bias with no place to go.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig

from vllm_loop_plugin.checkpoint.arrivals import missing_tensors_error, tower_prefixes
from vllm_loop_plugin.checkpoint.diagnose import MISMATCH_REMEDY
from vllm_loop_plugin.checkpoint.headers import PLAIN_DTYPES, Weights
from vllm_loop_plugin.checkpoint.manifest import expected_tensors


def _comparable(shape: Iterable[int]) -> list[int]:
    """vLLM also accepts a column of scales as a vector, and stacked experts transposed."""
    sizes = [size for size in shape if size != 1]
    return sizes[:1] + sorted(sizes[1:])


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
        self._decoder, self._unused, self._meanings = decoder, tuple(unused), meanings or {}
        self._towers = tower_prefixes(model)
        self._quant_config = quant_config = vllm_config.quant_config
        self._expected = expected = list(expected_tensors(model, vllm_config))
        self._shapes = {t.fused: t.fused_shape for t in expected if t.fused}
        self._shapes |= {t.name: t.shape for t in expected}
        self._unquantized = {n for t in expected if t.is_unquantized for n in (t.name, t.fused)}
        self._awaits_checkpoint = vllm_config.load_config.load_format != "dummy"
        self._remap = getattr(model, "maybe_remap_mistral", None)
        mappers = [mapper, quant_config and quant_config.get_checkpoint_weight_mapper()]
        self._renamers = [each.get_rename_mapper() for each in mappers if each is not None]

    def load(self, load_weights: Callable[[Weights], set[str]], weights: Weights) -> set[str]:
        """Runs the upstream `load_weights`, and checks each tensor on its way."""
        # Only the first load must be complete. A trainer may update some of the weights later.
        must_be_complete, self._awaits_checkpoint = self._awaits_checkpoint, False
        seen: set[str] = set()
        current = None

        def checked() -> Weights:
            nonlocal current
            for name, tensor in weights:
                renamed = self._remap(name, tensor.to("meta"))[0] if self._remap else name
                for renamer in self._renamers:
                    renamed = renamer.map_name(renamed)
                if not renamed.startswith(self._unused):
                    self._check(name, renamed, tensor)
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
            message = f"Tensor {current} does not fit the model: {cause}. {MISMATCH_REMEDY}"
            raise ValueError(message) from error
        if must_be_complete:
            self._refuse_missing(seen, loaded)
        return loaded

    def _check(self, name: str, renamed: str, tensor: Tensor) -> None:
        """`name` is the tensor's name in the checkpoint, and `renamed` its name in the model."""
        fault, is_quantized = None, self._quant_config is not None
        if renamed in self._shapes:
            expected = self._shapes[renamed]
            is_plain = not is_quantized or renamed in self._unquantized
            if expected is not None and _comparable(expected) != _comparable(tensor.shape):
                fault = f"has shape {list(tensor.shape)}, but the config needs {list(expected)}"
            elif is_plain and tensor.dtype not in PLAIN_DTYPES:
                fault = f"is {tensor.dtype}, but has no scale or is listed as not quantized"
        elif renamed.startswith(self._decoder) and renamed.endswith((".weight", ".bias")):
            # Some quantizers write a bias of zeros for layers that have none.
            is_zero_bias = is_quantized and name.endswith(".bias") and not tensor.any()
            # Online rotations keep their weights in modules that are created during the load.
            has_rotations = getattr(self._quant_config, "transform_config", None)
            what = next((text for part, text in self._meanings.items() if part in name), None)
            if what or not (is_zero_bias or has_rotations):
                fault = f"(shape {list(tensor.shape)}) is {what or 'unexpected'}"
        if fault:
            raise ValueError(f"Tensor {name} {fault}. {MISMATCH_REMEDY}")

    def _refuse_missing(self, seen: Collection[str], loaded: Collection[str] | None) -> None:
        # Some models rename a whole part, such as a vision tower, without a mapper. For a part
        # where no name was recognized, we trust the names that `load_weights` returned.
        recognized = {t.name.partition(".")[0] for t in self._expected if t.name in seen}
        missing = []
        for tensor in self._expected:
            parameter = tensor.fused or tensor.name
            if tensor.name.partition(".")[0] in recognized:
                arrived = tensor.name in seen or parameter in seen
            else:
                arrived = loaded is None or parameter in loaded
            if not (arrived or tensor.is_optional):
                missing.append(tensor.name)
        if missing:
            raise missing_tensors_error(missing, self._renamers, self._towers)
