"""Maps one of vLLM's layers back to the names and sizes of its tensors in a checkpoint."""

from collections.abc import Iterable
from typing import Any

import torch

ShardId = str | int | tuple[int, ...] | None

# Not every model lists these in its `packed_modules_mapping`.
FUSED_LAYERS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}
# Each FP4, FP8 or compressed-tensors layer has one of these.
SCALE_NAMES = ("weight_scale", "weight_scale_inv")
MATRICES = ("weight", "qweight", "weight_packed")
SCALES_BY_ROW = ("qzeros", "scales", "weight_scale", "weight_zero_point")
_SCALES = (*SCALES_BY_ROW, "weight_global_scale", "weight_scale_2", "weight_scale_inv")


def is_stored(layer: Any, kind: str) -> bool:
    """Whether a checkpoint must have this parameter. Others, such as cache scales, are optional."""
    quantizes_on_load = getattr(layer.quant_method, "uses_meta_device", False)
    if kind == "input_scale":  # 4-bit weights can run without it; 8-bit ones cannot
        dtype = getattr(getattr(layer, "weight", None), "dtype", None)
        return dtype in (torch.int8, torch.float8_e4m3fn) and not quantizes_on_load
    if kind == "bias":  # GPTQ gives experts an optional bias, even where the model has none
        return not hasattr(layer, "moe_config") or layer.moe_config.has_bias
    return kind in MATRICES or (kind in _SCALES and not quantizes_on_load)


def checkpoint_names(prefix: str, mappers: Iterable[Any]) -> list[str]:
    """`prefix`, then each name that one of vLLM's `WeightsMapper`s would turn into it.

    A config's patterns are written for the checkpoint's names. Renaming the patterns instead
    would miss globs, regular expressions and bare names such as `lm_head`.
    """
    names = [f"{prefix}."]
    for mapper in mappers:
        for old, new in mapper.orig_to_new_prefix.items():
            if new is not None and names[0].startswith(new):
                names.append(old + names[0].removeprefix(new))
        for old, new in mapper.orig_to_new_substr.items():
            names += [name.replace(new, old, 1) for name in names if new and new in name]
    return [name.removesuffix(".") for name in dict.fromkeys(names)]


def fused_parts(path: str, packed_modules: dict[str, list[str]]) -> list[str]:
    """The modules that vLLM fuses into a linear layer, or else the layer itself."""
    parent, dot, name = path.rpartition(".")
    return [parent + dot + part for part in (FUSED_LAYERS | packed_modules).get(name, [name])]


def shard_rows(layer: Any) -> dict[Any, int]:
    """The outputs of each shard of one of vLLM's layers, by the id that its loader takes."""
    if hasattr(layer, "org_vocab_size"):
        return {None: layer.org_vocab_size}
    if hasattr(layer, "total_num_kv_heads"):  # its own sizes count heads copied to several ranks
        return {
            "q": layer.total_num_heads * layer.head_size,
            "k": layer.total_num_kv_heads * layer.head_size,
            "v": layer.total_num_kv_heads * layer.v_head_size,
        }
    sizes = getattr(layer, "output_sizes", None)
    return dict(enumerate(sizes)) if sizes else {None: layer.output_size}


def part_of_shard(shard: int, num_shards: int, num_parts: int) -> int:
    """Which tensor of the checkpoint holds a shard. The first may hold several: GDN's q, k, v."""
    return max(shard - (num_shards - num_parts), 0)
