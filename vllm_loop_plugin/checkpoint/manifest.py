"""The tensors that a built model expects in its checkpoint, with their shapes on disk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_loop_plugin.checkpoint.headers import PLAIN_DTYPES
from vllm_loop_plugin.checkpoint.names import (
    MATRICES,
    SCALES_BY_ROW,
    fused_parts,
    is_stored,
    part_of_shard,
    shard_rows,
)
from vllm_loop_plugin.checkpoint.tied_head import claims_a_tie

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ExpectedTensor:
    name: str  # as in the checkpoint, but with the model's prefixes
    shape: Shape | None  # None where only the layer's weight loader knows it
    # The tensor that contains this one in a checkpoint that is fused on disk, and its shape.
    fused: str | None = None
    fused_shape: Shape | None = None
    is_unquantized: bool = False
    is_optional: bool = False
    parameter: str = ""  # the name of the model's parameter that it fills


def expected_tensors(model: Any, vllm_config: VllmConfig) -> Iterator[ExpectedTensor]:
    for name, parameter in model.named_parameters():  # Shared parameters come only once.
        if parameter.numel():
            tensors = _tensors_of(model, name, parameter, vllm_config)
            yield from (replace(tensor, parameter=name) for tensor in tensors)


def _tensors_of(
    model: Any, name: str, parameter: Any, vllm_config: VllmConfig
) -> Iterator[ExpectedTensor]:
    parallel, packed = vllm_config.parallel_config, getattr(model, "packed_modules_mapping", {})
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    is_plain = leaf in ("weight", "bias") and parameter.dtype in PLAIN_DTYPES
    if isinstance(module, RoutedExperts):
        kind = leaf.partition("_")[2]
        is_optional = not is_stored(module, kind)
        if (kind == "bias" or not is_optional) and not parallel.enable_ep_weight_filter:
            tensors = _expert_tensors(module, path, leaf)
            yield from (replace(tensor, is_optional=is_optional) for tensor in tensors)
    elif not hasattr(module, "quant_method"):
        is_sharded = parallel.tensor_parallel_size > 1 and hasattr(parameter, "weight_loader")
        shape = None if is_sharded else tuple(parameter.shape)
        yield ExpectedTensor(name, shape, is_unquantized=is_plain)
    elif not is_stored(module, leaf):
        return
    elif getattr(module.quant_method, "checks_its_tensors", False):
        for tensor in _linear_tensors(module, path, leaf, packed):
            is_optional = leaf == "bias" and not module.has_bias
            yield ExpectedTensor(tensor.name, None, tensor.fused, is_optional=is_optional)
    elif isinstance(module, LinearBase):
        tensors = _linear_tensors(module, path, leaf, packed)
        yield from (replace(tensor, is_unquantized=is_plain) for tensor in tensors)
    elif isinstance(module, VocabParallelEmbedding) and _is_table(parameter):
        # A tied checkpoint may store either the embedding or the LM head.
        is_optional = claims_a_tie(vllm_config.model_config)
        shape = (module.org_vocab_size, parameter.shape[1])
        yield ExpectedTensor(name, shape, is_unquantized=is_plain, is_optional=is_optional)
    else:
        yield ExpectedTensor(name, None)


def _is_table(parameter: torch.Tensor) -> bool:
    return parameter.dim() == 2 and getattr(parameter, "output_dim", None) == 0


def _linear_tensors(
    linear: Any, path: str, leaf: str, packed_modules: dict[str, list[str]]
) -> Iterator[ExpectedTensor]:
    sizes = list(shard_rows(linear).values())
    parts = fused_parts(path, packed_modules)
    whole = _full_shape(linear, leaf, sum(sizes))
    owners = [part_of_shard(shard, len(sizes), len(parts)) for shard in range(len(sizes))]
    for index, part in enumerate(parts):
        rows = sum(size for size, owner in zip(sizes, owners, strict=True) if owner == index)
        shape = _full_shape(linear, leaf, rows)
        yield ExpectedTensor(f"{part}.{leaf}", shape, f"{path}.{leaf}", whole)


def _full_shape(linear: Any, leaf: str, rows: int) -> Shape | None:
    """A parameter's shape for `rows` outputs, before tensor parallelism shards it."""
    if leaf == "bias":
        return (rows,)
    parameter = getattr(linear, leaf)
    output_dim, input_dim = (getattr(parameter, dim, None) for dim in ("output_dim", "input_dim"))
    ranks = linear.input_size // getattr(linear, "input_size_per_partition", linear.input_size)
    # Scales of 2-D blocks are rounded up, and some scales are not sharded along the inputs.
    is_plain_scale = ranks == 1 and not getattr(linear, "weight_block_size", None)
    if output_dim is None or not (leaf in MATRICES or (leaf in SCALES_BY_ROW and is_plain_scale)):
        return None
    shape = list(parameter.shape)
    shape[output_dim] = shape[output_dim] * rows // sum(linear.output_partition_sizes)
    if input_dim is not None:
        shape[input_dim] *= ranks
    return tuple(shape)


def _expert_tensors(experts: Any, path: str, leaf: str) -> Iterator[ExpectedTensor]:
    stack, _, kind = leaf.partition("_")
    config, parent = experts.moe_config, path.removesuffix(".routed_experts")
    shape = (config.intermediate_size, config.hidden_dim_unpadded)
    projections: tuple[str, ...]
    if stack == "w13":
        projections, fused = (experts.ckpt_gate_proj_name, experts.ckpt_up_proj_name), "gate_up"
    else:
        projections, fused, shape = (experts.ckpt_down_proj_name,), "down", shape[::-1]
    is_plain = kind == "weight" and getattr(experts, leaf).is_floating_point()
    stacked = (config.num_logical_experts, len(projections) * shape[0], shape[1])
    for expert in range(config.num_logical_experts):
        for projection in projections:
            name, fused_name = f"{parent}.{expert}.{projection}.{kind}", f"{parent}.{fused}_proj"
            yield ExpectedTensor(
                name, shape if is_plain else None, fused_name, stacked if is_plain else None
            )
