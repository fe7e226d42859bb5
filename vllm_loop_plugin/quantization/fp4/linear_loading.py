"""Loads one FP4 linear layer: checks each tensor, and notes which shards have arrived."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import set_weight_attrs

from vllm_loop_plugin.checkpoint.names import ShardId, module_of_shard, shard_rows, shards_of
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP, Fp4Weight
from vllm_loop_plugin.quantization.fp4.formats import (
    REMEDY,
    UNSUPPORTED_TENSORS,
    Fp4Format,
    random_fp4,
    unsupported,
)


class Fp4Loader:
    """vLLM's own loader shards and places the rows, for fused layers and for tensor parallelism.

    A global scale is repeated for each row and loaded in the same way, so each shard keeps its own.
    """

    def __init__(
        self,
        layer: Any,
        fp4: Fp4Format,
        part_names: list[str],
        local_shape: tuple[int, int],
        inputs: int,
        vllm_loader: Callable[..., None],
    ) -> None:
        self._fp4, self._part_names, self._vllm_loader = fp4, part_names, vllm_loader
        self._inputs, self._rows = inputs, shard_rows(layer)
        self.input_scales: list[float] = []

        rows, local_inputs = local_shape
        if local_inputs % fp4.group:
            raise ValueError(
                f"{part_names[0]} has {local_inputs} inputs on each rank, but {fp4.name} needs a "
                f"multiple of {fp4.group}. Use a smaller --tensor-parallel-size."
            )
        scale_type = torch.float8_e4m3fn if fp4.group == NVFP4_GROUP else torch.uint8
        matrix = {"output_dim": 0, "input_dim": 1}
        self._add(layer, fp4.codes, (rows, local_inputs // 2), torch.uint8, matrix)
        self._add(layer, "weight_scale", (rows, local_inputs // fp4.group), scale_type, matrix)
        if fp4.global_scale:
            self._add(layer, fp4.global_scale, (rows,), torch.float32, {})
        required = filter(None, (fp4.codes, "weight_scale", fp4.global_scale))
        self._awaited = {kind: set(self._rows) for kind in required}
        self._optional = list(filter(None, (fp4.input_scale, *UNSUPPORTED_TENSORS)))
        for kind in self._optional:  # vLLM needs a parameter for every stored tensor
            self._add(layer, kind, (0,), torch.float32, {})

    def _add(
        self,
        layer: Any,
        kind: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        dims: dict[str, int],
    ) -> None:
        # vLLM's reloading needs a function with a name, and an argument called `param`.
        def load(param: Tensor, loaded_weight: Tensor, shard_id: ShardId = None) -> None:
            self._load(kind, param, loaded_weight, shard_id)

        parameter = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)
        set_weight_attrs(parameter, dims | {"weight_loader": load})
        layer.register_parameter(kind, parameter)

    def _name(self, kind: str, shard: str | int | None) -> str:
        return f"{module_of_shard(shard, self._rows, self._part_names)}.{kind}"

    def _load(self, kind: str, parameter: Tensor, tensor: Tensor, shard_id: ShardId) -> None:
        shards = shards_of(shard_id, self._rows)
        rows, fp4, name = [self._rows[s] for s in shards], self._fp4, self._name(kind, shards[0])
        if kind in UNSUPPORTED_TENSORS:
            raise unsupported(f"{UNSUPPORTED_TENSORS[kind]}, which has the tensor {name}")
        if kind == fp4.input_scale:
            if tensor.isnan().any():
                raise ValueError(f"Tensor {name} holds NaN. {REMEDY}")
            self.input_scales += (tensor.reciprocal() if fp4.divides else tensor).flatten().tolist()
            return
        if kind == fp4.global_scale:
            tensor = fp4.multiplier(name, tensor).expand(sum(rows))
            # Set only here: Falcon reorders the rows of any tensor whose parameter has it.
            parameter = nn.Parameter(parameter.data, requires_grad=False)
            set_weight_attrs(parameter, {"output_dim": 0})
        else:
            check = fp4.check_codes if kind == fp4.codes else fp4.check_scales
            tensor = check(name, tensor, sum(rows), self._inputs)
        for shard, piece in zip(shards, tensor.split(rows), strict=True):
            self._vllm_loader(parameter, piece, *([] if shard is None else [shard]))
            self._awaited[kind].discard(shard)

    def finish(self, layer: Any, is_dummy: bool) -> Fp4Weight:
        """Takes the parameters off the layer, and returns them as one weight."""
        for kind, shards in self._awaited.items():
            if shards and not is_dummy:
                names = sorted({self._name(kind, shard) for shard in shards})
                raise ValueError(f"The checkpoint lacks {', '.join(names)}. {REMEDY}")
        loaded = {kind: getattr(layer, kind).data for kind in self._awaited}
        for kind in (*loaded, *self._optional):
            delattr(layer, kind)
        self._awaited = {kind: set(self._rows) for kind in loaded}  # for a reload
        codes, scales = loaded[self._fp4.codes], loaded["weight_scale"].view(torch.uint8)
        ones = codes.new_ones(len(codes), dtype=torch.float32)
        if is_dummy:
            self.input_scales = [1.0]
            return Fp4Weight(codes, scales, ones * random_fp4(self._fp4, codes, scales))
        return Fp4Weight(codes, scales, loaded.get(self._fp4.global_scale or "", ones))
