"""Lists a checkpoint's modules and their scales, to check its quantization config against."""

from collections.abc import Collection, Sequence
from typing import Any

from vllm_loop_plugin.checkpoint.names import SCALE_NAMES, checkpoint_names
from vllm_loop_plugin.quantization.fp4.formats import REMEDY

_PLAIN = {"weight", "bias"}
# Quantizers leave these unquantized, and do not always list them.
_OFTEN_UNQUANTIZED = ("lm_head", "mtp")


class ModulesOnDisk:
    """With no tensors, as under `load_format="dummy"`, the config is taken at its word."""

    def __init__(self, tensors: Collection[str] = ()) -> None:
        self._kinds: dict[str, set[str]] = {}
        for tensor in tensors:
            module, _, kind = tensor.rpartition(".")
            self._kinds.setdefault(module, set()).add(kind)
        self._mappers: list[Any] = []
        self._renamed: dict[str, str] = {}

    def add_mapper(self, mapper: Any) -> None:
        """One of vLLM's `WeightsMapper`s. Those of inner models come after the outer one's."""
        self._mappers.append(mapper)
        for name, stored in ({module: module for module in self._kinds} | self._renamed).items():
            if renamed := mapper.map_name(f"{name}.weight"):
                self._renamed[renamed.removesuffix(".weight")] = stored

    def names(self, prefix: str) -> list[str]:
        """The names that checkpoints may give a module. This checkpoint's name comes last."""
        names = checkpoint_names(prefix, self._mappers)
        stored = self._renamed.get(prefix) or next((n for n in names if n in self._kinds), None)
        return [name for name in names if name != stored] + [stored] if stored else names

    def present(self, parts: Sequence[str]) -> list[str]:
        """Gemma 4 fuses a `v_proj` that some layers lack. If all are absent, all are returned."""
        return [part for part in parts if self.names(part)[-1] in self._kinds] or list(parts)

    def kinds(self, prefix: str) -> set[str]:
        """The last parts of the names of a module's tensors."""
        return self._kinds.get(self.names(prefix)[-1], set())

    def has_scales(self, prefix: str) -> bool:
        return not self.kinds(prefix).isdisjoint(SCALE_NAMES)

    def is_unquantized_anyway(self, prefix: str) -> bool:
        name = self.names(prefix)[-1]
        is_plain = name in self._kinds and self._kinds[name] <= _PLAIN
        return is_plain and any(word in _OFTEN_UNQUANTIZED for word in name.split("."))

    def check(self, parts: Sequence[str], is_quantized: bool, has_bias: bool = False) -> None:
        for part in parts:
            name = self.names(part)[-1]
            if is_quantized and has_bias and "bias" not in self._kinds.get(name, ["bias"]):
                raise ValueError(f"The checkpoint lacks {name}.bias. {REMEDY}")
            if name not in self._kinds or self.has_scales(part) == is_quantized:
                continue
            if is_quantized:
                raise ValueError(
                    f"The checkpoint lacks {name}.weight_scale, though its config quantizes that "
                    "layer. If the layer is not quantized, add its name to the config's `ignore` "
                    "list, whose entries match only whole parts of a name, or use `*`. Otherwise "
                    "download the checkpoint again."
                )
            raise ValueError(
                f"The checkpoint has {name}.weight_scale, but the config excludes that layer, "
                f"ties it to the embedding, or gives it a format that vLLM lacks. {REMEDY}"
            )
