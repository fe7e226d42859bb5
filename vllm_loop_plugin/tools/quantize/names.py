"""The names under which each family's publisher stores its tensors, which vLLM reads.

Trainers and releases of transformers put other prefixes before the same tensors, such as
`model.language_model.language_model.`. The quantizer writes the published names instead.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# `base_model` comes from PEFT, `module` from DistributedDataParallel, `_orig_mod` from compiling.
_WRAPPERS = re.compile(r"^((model|language_model|base_model|module|_orig_mod)\.)*")


@dataclass(frozen=True)
class Names:
    decoder: str = "model."
    head: str = "lm_head.weight"
    towers: tuple[str, ...] = ()  # prefixes of the vision tower and its projector
    unused: tuple[str, ...] = ()  # prefixes that vLLM reads only for speculative decoding
    modules: tuple[str, ...] = ("embed_tokens", "layers", "norm")  # in the decoder
    renamed: Mapping[str, str] = field(default_factory=dict)  # by their names in transformers
    computed: tuple[str, ...] = ("inv_freq", "position_ids")  # buffers that some writers save

    def prefix(self, module: str) -> str:
        """Of the tensors of a module of transformers' decoder, such as "norm" or "layers.0"."""
        return f"{self.decoder}{self.renamed.get(module, module)}."

    @property
    def embedding(self) -> str:
        return self.prefix("embed_tokens") + "weight"

    @staticmethod
    def outermost(prefix: str) -> str:
        """The first module in a name that is no wrapper."""
        return _WRAPPERS.sub("", prefix).partition(".")[0]

    def published(self, name: str) -> str | None:
        """Returns None for a tensor that is no weight, and an unknown name as it is."""
        if name.endswith(self.computed):
            return None
        bare = _WRAPPERS.sub("", name)
        module, _, rest = bare.partition(".")
        if self.decoder == f"{module}.":  # a decoder whose own name is no wrapper's
            return bare
        if module in self.modules:
            return self.decoder + bare
        if bare == "lm_head.weight":
            return self.head
        for prefix in (*self.towers, *self.unused):
            if self.outermost(prefix) == module:
                return prefix + rest.removeprefix("vision_model.")
        return name


NAMES_BY_MODEL_TYPE = {
    "gemma3": Names(
        "language_model.model.",
        "language_model.lm_head.weight",
        towers=("vision_tower.vision_model.", "multi_modal_projector."),
    ),
    "qwen3_5_text": Names(unused=("mtp.",)),
    "qwen3_5": Names("model.language_model.", towers=("model.visual.",), unused=("mtp.",)),
}
