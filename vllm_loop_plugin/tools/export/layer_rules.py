"""Rewrites the keys of a config that go by a layer's number, for layers that are copied out.

This is only a proposal: `proof.py` then compares the layers that the two configs build.
"""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

from vllm_loop_plugin.base.validation import is_integer
from vllm_loop_plugin.tools.folders.config import build_config

# The layers below this number are of one kind, and the others of another.
_THRESHOLDS = (
    *("max_window_layers", "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"),
)
# The kinds repeat after so many layers. transformers turns each of these into a list.
_PERIODS = (
    *("sliding_window_pattern", "_sliding_window_pattern", "full_attention_interval"),
    *("no_rope_layer_interval", "global_attn_every_n_layers"),
)
_NOT_BY_LAYER = re.compile("token|architectures|time_step|_section|feature_layer")


def expanded_config(stored: dict[str, Any], visits: Sequence[int]) -> dict[str, Any]:
    built, result = build_config(stored).get_text_config(), copy.deepcopy(stored)
    text, count = _text_section(result), built.num_hidden_layers
    # A list that transformers derives is written out, since its rule may not fit the new order.
    derived = {key: v for key, v in built.to_dict().items() if isinstance(v, list) and v}
    for key, value in (derived | {k: v for k, v in text.items() if v not in (None, [])}).items():
        if (new := _rewritten(key, value, visits, count)) is not None:
            text[key] = new
    for key in filter(text.get, _PERIODS):
        period = text[key] if is_integer(text[key]) else len(text[key])
        if any((visit - layer) % period for visit, layer in enumerate(visits)):
            del text[key]
    if (step := text.get("decoder_sparse_step") or 1) > 1:  # Qwen's experts
        listed = built.mlp_only_layers or ()
        dense = [i for i, layer in enumerate(visits) if layer in listed or (layer + 1) % step]
        text |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}
    if hasattr(built, "scale_depth"):  # MiniCPM divides it by the root of the number of layers
        text["scale_depth"] = built.scale_depth * math.sqrt(len(visits) / count)
    names = {"num_hidden_layers", built.attribute_map.get("num_hidden_layers", "num_hidden_layers")}
    text |= dict.fromkeys(names & text.keys() or names, len(visits))
    return result


def irregular_lists(config: dict[str, Any]) -> list[str]:
    """The lists of the layers' kinds that differ from the family's usual rule."""
    built, keys = build_config(config).get_text_config(), []
    for key in ("layer_types", "no_rope_layers"):
        without = copy.deepcopy(config)
        if len(set(_text_section(without).pop(key, None) or ())) > 1:
            usual = getattr(build_config(without).get_text_config(), key, None)
            keys += [key] * (usual != getattr(built, key))
    return keys


def _text_section(config: dict[str, Any]) -> dict[str, Any]:
    section = config.get("text_config")
    return section if isinstance(section, dict) else config


def _rewritten(key: str, value: Any, visits: Sequence[int], count: int) -> Any:
    """Returns None for a key that does not go by layer."""
    if key in _THRESHOLDS and is_integer(value):
        return next((i for i, layer in enumerate(visits) if layer >= value), len(visits))
    if key == "moe_layer_end_index" and is_integer(value) and value >= 0:  # ERNIE's last experts
        return max((i for i, layer in enumerate(visits) if layer <= value), default=None)
    if isinstance(value, str) and "pattern" in key and len(value) == count:
        return "".join(value[layer] for layer in visits)
    if not isinstance(value, list) or _NOT_BY_LAYER.search(key):
        return None
    is_numbers = all(is_integer(each) and 0 <= each < count for each in value)
    if is_numbers and value == sorted(set(value)) and re.search("layer|idx", key):
        return [visit for visit, layer in enumerate(visits) if layer in value]
    # A list may go on for the layers of an MTP draft.
    if len(value) == count or (len(value) > count and "layer" in key):
        return [*(value[layer] for layer in visits), *value[count:]]
    return None
