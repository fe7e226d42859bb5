"""The names under which each family's publisher stores its tensors, which vLLM reads.

Trainers and releases of transformers put other prefixes before the same tensors, such as
`model.language_model.language_model.`. The quantizer writes the published names instead.
"""

import re
from dataclasses import dataclass

from vllm_loop_plugin.loop.family import SENSENOVA_MODEL_TYPE

# `base_model` comes from PEFT, `module` from DistributedDataParallel, `_orig_mod` from compiling.
_WRAPPERS = re.compile(r"^((model|language_model|base_model|module|_orig_mod)\.)*")
_IN_THE_DECODER = ("embed_tokens.", "layers.", "norm.", "loop_gate.")
_COMPUTED = ("inv_freq", "position_ids")  # buffers that old releases of transformers saved


@dataclass(frozen=True)
class Names:
    decoder: str = "model."
    head: str = "lm_head.weight"
    towers: tuple[str, ...] = ()  # the prefixes of what reads images
    unused: tuple[str, ...] = ()  # the prefixes of what vLLM passes over, unless it drafts

    @property
    def embedding(self) -> str:
        return f"{self.decoder}embed_tokens.weight"

    def published(self, name: str) -> str | None:
        """None for a tensor that is no weight. A name that is not known stays as it is."""
        if name.endswith(_COMPUTED):
            return None
        bare = _WRAPPERS.sub("", name)
        if bare.startswith(_IN_THE_DECODER):
            return self.decoder + bare
        if bare == "lm_head.weight":
            return self.head
        module, _, rest = bare.partition(".")
        for prefix in (*self.towers, *self.unused):
            if _WRAPPERS.sub("", prefix).startswith(f"{module}."):
                return prefix + rest.removeprefix("vision_model.")
        return name


_QWEN3_5 = "model.language_model."
_BY_MODEL_TYPE = {
    "gemma3": Names(
        "language_model.model.",
        "language_model.lm_head.weight",
        towers=("vision_tower.vision_model.", "multi_modal_projector."),
    ),
    "qwen3_5_text": Names(unused=("mtp.",)),
    **dict.fromkeys(
        ("qwen3_5", SENSENOVA_MODEL_TYPE),
        Names(_QWEN3_5, towers=("model.visual.",), unused=("mtp.",)),
    ),
}


def names_of(model_type: str) -> Names:
    return _BY_MODEL_TYPE.get(model_type, Names())
