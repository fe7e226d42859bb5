"""What the 4-bit methods for linear layers share: their setup, and how they load shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_loop_plugin.checkpoint.names import ShardId, part_of_shard, shard_rows
from vllm_loop_plugin.quantization.few_tokens import FewTokenMethod
from vllm_loop_plugin.quantization.startup import join_engine

Loader = Callable[[Tensor, Tensor, list[Any]], None]  # takes a parameter, a tensor and its shards


class Shards:
    """The shards of one of vLLM's layers, such as q, k and v, and their modules on disk."""

    def __init__(
        self, layer: Any, part_names: list[str], local_inputs: int, vllm_loader: Any
    ) -> None:
        self.rows, self.local_inputs = shard_rows(layer), local_inputs
        self._part_names, self._vllm_loader = part_names, vllm_loader

    def module(self, shard: Any) -> str:
        index = list(self.rows).index(shard)
        return self._part_names[part_of_shard(index, len(self.rows), len(self._part_names))]

    def require_whole_groups(self, format_name: str, group: int) -> None:
        if self.local_inputs % group:
            raise ValueError(
                f"{self._part_names[0]} has {self.local_inputs} inputs on each rank, but "
                f"{format_name} needs a multiple of {group}. Use a smaller --tensor-parallel-size."
            )

    def parameter(self, load: Loader, data: Tensor, **dims: int) -> nn.Parameter:
        # vLLM's reloading needs a function with a name, and an argument called `param`.
        def weight_loader(param: Tensor, loaded_weight: Tensor, shard_id: ShardId = None) -> None:
            # No id means all shards: the layer is not fused, or is fused on disk.
            shards = list(shard_id) if isinstance(shard_id, tuple) else [shard_id]
            load(param, loaded_weight, list(self.rows) if shard_id is None else shards)

        parameter = nn.Parameter(data, requires_grad=False)
        set_weight_attrs(parameter, {**dims, "weight_loader": weight_loader})
        return parameter

    def place(self, parameter: Tensor, tensor: Tensor, shards: list[Any]) -> None:
        """vLLM's own loader takes this rank's part of each shard, and puts it in its rows."""
        for shard, piece in zip(shards, tensor.split([self.rows[s] for s in shards]), strict=True):
            self._vllm_loader(parameter, piece, *([] if shard is None else [shard]))


class FourBitLinearMethod(FewTokenMethod, LinearMethodBase):
    """One for each layer. `part_names` are the checkpoint's modules that vLLM fuses into it."""

    def __init__(self, part_names: list[str]) -> None:
        self._part_names, self._vllm_config = part_names, get_current_vllm_config()
        self._is_dummy = self._vllm_config.load_config.load_format == "dummy"
        self._paths = join_engine(self, self._vllm_config)

    @override
    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._dtype, self._widths = params_dtype, output_partition_sizes
        self._paths.wait_for(layer)
        loader = extra_weight_attrs["weight_loader"]
        shards = Shards(layer, self._part_names, input_size_per_partition, loader)
        self._start_loading(layer, shards, input_size)

    def _start_loading(self, layer: Any, shards: Shards, inputs: int) -> None:
        """Gives the layer the parameters that the checkpoint's tensors are loaded into."""
        raise NotImplementedError


def set_parameters(layer: nn.Module, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor, False))
