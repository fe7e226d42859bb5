"""Loads one FP4 linear layer: checks each tensor, and notes which shards have arrived."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import set_weight_attrs

from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP, Fp4Weight
from vllm_loop_plugin.quantization.fp4.formats import (
    REMEDY,
    UNSUPPORTED_TENSORS,
    Fp4Format,
    random_fp4,
    unsupported,
)
from vllm_loop_plugin.quantization.linear import Shards


class Fp4Loader:
    """A global scale is loaded as one value for each row, so that each shard keeps its own."""

    def __init__(self, layer: Any, fp4: Fp4Format, shards: Shards, rows: int, inputs: int) -> None:
        self._fp4, self._shards, self._inputs = fp4, shards, inputs
        self.input_scales: list[float] = []
        shards.require_whole_groups(fp4.name, fp4.group)

        def add(kind: str, dtype: torch.dtype, *shape: int) -> None:
            dims = {"output_dim": 0, "input_dim": 1} if len(shape) == 2 else {}
            load, data = functools.partial(self._load, kind), torch.empty(shape, dtype=dtype)
            layer.register_parameter(kind, shards.parameter(load, data, **dims))

        scale_type = torch.float8_e4m3fn if fp4.group == NVFP4_GROUP else torch.uint8
        add(fp4.codes, torch.uint8, rows, shards.local_inputs // 2)
        add("weight_scale", scale_type, rows, shards.local_inputs // fp4.group)
        if fp4.global_scale:
            add(fp4.global_scale, torch.float32, rows)
        required = filter(None, (fp4.codes, "weight_scale", fp4.global_scale))
        self._awaited = {kind: set(shards.rows) for kind in required}
        self._optional = list(filter(None, (fp4.input_scale, *UNSUPPORTED_TENSORS)))
        for kind in self._optional:  # vLLM needs a parameter for every stored tensor
            add(kind, torch.float32, 0)

    def _load(self, kind: str, parameter: Tensor, tensor: Tensor, shards: list[Any]) -> None:
        fp4, name = self._fp4, f"{self._shards.module(shards[0])}.{kind}"
        rows = sum(self._shards.rows[shard] for shard in shards)
        if kind in UNSUPPORTED_TENSORS:
            raise unsupported(f"{UNSUPPORTED_TENSORS[kind]}, which has the tensor {name}")
        if kind == fp4.input_scale:
            if tensor.isnan().any():
                raise ValueError(f"Tensor {name} holds NaN. {REMEDY}")
            self.input_scales += (tensor.reciprocal() if fp4.divides else tensor).flatten().tolist()
            return
        if kind == fp4.global_scale:
            tensor = fp4.multiplier(name, tensor).expand(rows)
            # Set only here: Falcon reorders the rows of any tensor whose parameter has it.
            parameter = nn.Parameter(parameter.data, requires_grad=False)
            set_weight_attrs(parameter, {"output_dim": 0})
        else:
            check = fp4.check_codes if kind == fp4.codes else fp4.check_scales
            tensor = check(name, tensor, rows, self._inputs)
        self._shards.place(parameter, tensor, shards)
        self._awaited[kind] -= set(shards)

    def finish(self, layer: Any, is_dummy: bool) -> Fp4Weight:
        """Takes the parameters off the layer, and returns them as one weight."""
        for kind, shards in self._awaited.items():
            if shards and not is_dummy:
                names = sorted({f"{self._shards.module(shard)}.{kind}" for shard in shards})
                raise ValueError(f"The checkpoint lacks {', '.join(names)}. {REMEDY}")
        loaded = {kind: getattr(layer, kind).data for kind in self._awaited}
        for kind in (*loaded, *self._optional):
            delattr(layer, kind)
        self._awaited = {kind: set(self._shards.rows) for kind in loaded}  # for a reload
        codes, scales = loaded[self._fp4.codes], loaded["weight_scale"].view(torch.uint8)
        ones = codes.new_ones(len(codes), dtype=torch.float32)
        if is_dummy:
            self.input_scales = [1.0]
            return Fp4Weight(codes, scales, ones * random_fp4(self._fp4, codes, scales))
        return Fp4Weight(codes, scales, loaded.get(self._fp4.global_scale or "", ones))
