"""The tensors that a config calls for, from transformers' model built without weights."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from vllm_loop_plugin.checkpoint.ledger import Shape
from vllm_loop_plugin.families.sensenova.config import RouterSettings
from vllm_loop_plugin.speech.weights import TEXT_EMBEDDING

_FIRST_NORM = re.compile(r"((?:model\.|language_model\.)*)layers\.\d+\.input_layernorm\.weight")


def decoder_prefix(names: Any) -> str | None:
    """What comes before `layers.`, which differs between writers of one model."""
    return next((found[1] for name in names if (found := _FIRST_NORM.fullmatch(name))), None)


def dense_shapes(
    config: Any, architecture: str, routers: RouterSettings | None
) -> dict[str, Shape]:
    """With transformers' names, and experts apart as checkpoints keep them."""
    config = copy.deepcopy(config)
    text, config._attn_implementation = config.get_text_config(), "eager"
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        text.rope_parameters.setdefault("factor", 1.0)  # MiniCPM3's class fails without it
    with torch.device("meta"):
        model = getattr(transformers, architecture)(config)
    shapes = _shapes_of(model)
    for layer in routers.layers if routers else ():
        assert routers is not None
        for router in (f"{decoder_prefix(shapes)}layers.{layer}.mhc_{s}" for s in ("attn", "ffn")):
            shapes[f"{router}.weight"] = (routers.rows, routers.streams * text.hidden_size)
            shapes[f"{router}.bias"] = (routers.rows,)
    return shapes


def speech_shapes(config: Any) -> dict[str, Shape]:
    """Qwen3-Omni's Talker and Code2Wav, and the Thinker's embedding."""
    config, thinker = copy.deepcopy(config), config.thinker_config.text_config
    with torch.device("meta"):
        parts = {
            "talker": transformers.Qwen3OmniMoeTalkerForConditionalGeneration(config.talker_config),
            "code2wav": transformers.Qwen3OmniMoeCode2Wav(config.code2wav_config),
        }
    embedding = {f"{TEXT_EMBEDDING}weight": (thinker.vocab_size, thinker.hidden_size)}
    return embedding | _shapes_of(torch.nn.ModuleDict(parts))


def _shapes_of(model: torch.nn.Module) -> dict[str, Shape]:
    return {
        name: shape
        for stacked, parameter in model.named_parameters()
        for name, shape in _unstacked(stacked, tuple(parameter.shape))
    }


def _unstacked(name: str, shape: Shape) -> Iterator[tuple[str, Shape]]:
    parent, _, stack = name.rpartition(".")
    if not parent.endswith(".experts"):
        yield name, shape
        return
    parts = stack.removesuffix("_proj").split("_")
    for expert in range(shape[0]):
        for part in parts:
            yield f"{parent}.{expert}.{part}_proj.weight", (shape[1] // len(parts), shape[2])
