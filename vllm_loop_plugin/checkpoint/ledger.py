"""Compares a checkpoint's tensors with those that a model needs."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]
Weights = Iterable[tuple[str, torch.Tensor]]

PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
REMEDY = "Check that config.json and --hf-overrides describe these weights, or download them again."


@dataclass(frozen=True)
class Needed:
    """One tensor. Names are the checkpoint's, with the model's prefixes."""

    name: str
    shape: Shape | None  # None where only the layer's loader knows
    # The tensor that holds this one in a checkpoint that is fused on disk, and its shape.
    fused: str | None = None
    fused_shape: Shape | None = None
    is_dense: bool = False  # whether the model takes its values as they are
    is_optional: bool = False


def _essentials(shape: Shape) -> list[int]:
    """vLLM takes a column of scales as a vector too, and stacked experts either way round."""
    sizes = [size for size in shape if size != 1]
    return sizes[:1] + sorted(sizes[1:])


class Ledger:
    """Below the prefix `decoder` no weight may be left over, unless it `may_have_more`."""

    def __init__(
        self, needed: Iterable[Needed], decoder: str, is_quantized: bool, may_have_more: bool
    ) -> None:
        self._needed, self._decoder = list(needed), decoder
        self._is_quantized, self._may_have_more = is_quantized, may_have_more
        self._shapes = {t.fused: t.fused_shape for t in self._needed if t.fused}
        self._shapes |= {t.name: t.shape for t in self._needed}
        self._dense = {name for t in self._needed if t.is_dense for name in (t.name, t.fused)}

    def check(self, name: str, renamed: str, shape: Shape, tensor: torch.Tensor | None) -> None:
        """`name` is the tensor's on disk, and `renamed` in the model."""
        if renamed in self._shapes:
            expected = self._shapes[renamed]
            if expected is not None and _essentials(expected) != _essentials(shape):
                raise ValueError(
                    f"Tensor {name} has shape {list(shape)}, but the config needs "
                    f"{list(expected)}. {REMEDY}"
                )
            is_plain = not self._is_quantized or renamed in self._dense
            if is_plain and tensor is not None and tensor.dtype not in PLAIN_DTYPES:
                raise ValueError(
                    f"Tensor {name} is {tensor.dtype}, but has no scale or is listed as not "
                    f"quantized. {REMEDY}"
                )
        elif renamed.startswith(self._decoder) and renamed.endswith((".weight", ".bias")):
            # Some quantizers write a bias of zeros for layers that have none.
            may_be_zeros = self._is_quantized and name.endswith(".bias")
            is_harmless = may_be_zeros and (tensor is None or tensor.is_meta or not tensor.any())
            if ".mhc_" in name or not (is_harmless or self._may_have_more):
                what = "a router that mhc does not use" if ".mhc_" in name else "unexpected"
                raise ValueError(f"Tensor {name} (shape {list(shape)}) is {what}. {REMEDY}")

    def refuse_missing(
        self,
        seen: Collection[str | None],
        loaded: Collection[str] | None = None,
        name_on_disk: Callable[[str], str] = str,
        towers: tuple[str, ...] = (),
    ) -> None:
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
                missing.append(tensor.name)
        if missing:
            raise missing_tensors_error(missing, name_on_disk, towers)


def missing_tensors_error(
    missing: list[str], name_on_disk: Callable[[str], str], towers: tuple[str, ...]
) -> ValueError:
    """`missing` has the model's names, and `towers` the prefixes of its encoders."""
    names = list(dict.fromkeys(map(name_on_disk, missing)))
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    is_text_whole = all(name.startswith(towers) for name in missing)
    hint = " To serve text alone, pass --language-model-only." if is_text_whole else ""
    return ValueError(f"The checkpoint lacks {', '.join(names[:4])}{more}. {REMEDY}{hint}")
