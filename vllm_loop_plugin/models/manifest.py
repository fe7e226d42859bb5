"""The tensors that a built model needs from its checkpoint, as they lie on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_loop_plugin.checkpoint.headers import Shape
from vllm_loop_plugin.loop.visits import is_repeat

_MATRICES = ("weight", "qweight", "weight_packed")
# A quantized layer's other parameters, such as input and cache scales, are optional.
_SCALES = (
    "qzeros",
    "scales",
    "weight_global_scale",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
)
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


@dataclass(frozen=True)
class Needed:
    """One tensor. Names are the checkpoint's, with vLLM's prefixes."""

    name: str
    shape: Shape | None  # None where only the layer's loader knows
    # The tensor that holds this one in a checkpoint that is fused on disk, and its shape.
    fused: str | None = None
    fused_shape: Shape | None = None


def needed_tensors(model: Any, vllm_config: VllmConfig) -> Iterator[Needed]:
    fused_layers = _FUSED | model.packed_modules_mapping
    parallel = vllm_config.parallel_config
    for name, parameter in model.named_parameters():  # shared and tied ones come once
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if is_repeat(path) or parameter.numel() == 0:
            continue
        if isinstance(module, RoutedExperts):
            kind = leaf.partition("_")[2]
            if _is_stored(module, kind) and not parallel.enable_ep_weight_filter:
                yield from _expert_tensors(module, path, leaf)
        elif not hasattr(module, "quant_method"):
            is_sharded = parallel.tensor_parallel_size > 1 and hasattr(parameter, "weight_loader")
            yield Needed(name, None if is_sharded else tuple(parameter.shape))
        elif not _is_stored(module, leaf):
            continue
        elif isinstance(module, LinearBase):
            yield from _linear_tensors(module, path, leaf, fused_layers)
        elif isinstance(module, VocabParallelEmbedding) and leaf == "weight":
            yield Needed(name, (module.org_vocab_size, *parameter.shape[1:]))
        else:
            yield Needed(name, None)


def _is_stored(module: nn.Module, kind: str) -> bool:
    quantizes_on_load = getattr(module.quant_method, "uses_meta_device", False)
    return kind in (*_MATRICES, "bias") or (kind in _SCALES and not quantizes_on_load)


def _linear_tensors(
    linear: Any, path: str, leaf: str, fused_layers: dict[str, list[str]]
) -> Iterator[Needed]:
    sizes = list(getattr(linear, "output_sizes", [linear.output_size]))
    if isinstance(linear, QKVParallelLinear):  # vLLM counts heads that it copies to several ranks
        sizes[1:] = [linear.total_num_kv_heads * n for n in (linear.head_size, linear.v_head_size)]
    parent, dot, own_name = path.rpartition(".")
    parts = fused_layers.get(own_name, [own_name])
    joined = len(sizes) - len(parts) + 1  # GDN's q, k and v are one tensor
    whole = _full_shape(linear, leaf, sum(sizes))
    for part, rows in zip(parts, [sum(sizes[:joined]), *sizes[joined:]], strict=True):
        shape = _full_shape(linear, leaf, rows)
        yield Needed(f"{parent}{dot}{part}.{leaf}", shape, f"{path}.{leaf}", whole)


def _full_shape(linear: Any, leaf: str, rows: int) -> Shape | None:
    """A parameter's shape for `rows` outputs, before tensor parallelism cuts it."""
    if leaf == "bias":
        return (rows,)
    parameter = getattr(linear, leaf)
    dims: list[Any] = [getattr(parameter, dim, None) for dim in ("output_dim", "input_dim")]
    if leaf not in _MATRICES or None in dims:
        return None
    shape = list(parameter.shape)
    shape[dims[0]] = shape[dims[0]] * rows // sum(linear.output_partition_sizes)
    shape[dims[1]] *= linear.input_size // getattr(
        linear, "input_size_per_partition", linear.input_size
    )
    return tuple(shape)


def _expert_tensors(experts: Any, path: str, leaf: str) -> Iterator[Needed]:
    stack, _, kind = leaf.partition("_")
    config, parent = experts.moe_config, path.removesuffix(".routed_experts")
    shape = (config.intermediate_size, config.hidden_dim_unpadded)
    projections: tuple[str, ...]
    if stack == "w13":
        projections, fused = (experts.ckpt_gate_proj_name, experts.ckpt_up_proj_name), "gate_up"
    else:
        projections, fused, shape = (experts.ckpt_down_proj_name,), "down", shape[::-1]
    is_dense = kind == "weight" and getattr(experts, leaf).is_floating_point()
    for expert in range(config.num_logical_experts):
        for projection in projections:
            name = f"{parent}.{expert}.{projection}.{kind}"
            yield Needed(name, shape if is_dense else None, f"{parent}.{fused}_proj")
