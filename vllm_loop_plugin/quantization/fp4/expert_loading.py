"""Loads one layer of FP4 experts: checks each tensor, and takes this rank's shard of it."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import set_weight_attrs

from vllm_loop_plugin.kernels.w4.experts.reference import Projection
from vllm_loop_plugin.quantization.fp4.formats import REMEDY, Fp4Format, random_fp4, unsupported

# vLLM's id of a projection -> its stack of parameters, and its rows in an expert's matrix
_PLACES = {
    "w1": ("w13", slice(0, None, 2)),
    "w3": ("w13", slice(1, None, 2)),
    "w2": ("w2", slice(None)),
}


class ExpertLoader:
    """The parameters have vLLM's names, by which each model's own loader finds them.

    Tensor parallelism splits the width between scale blocks, so the last rank may be zero-padded.
    """

    def __init__(self, layer: Any, fp4: Fp4Format, dtype: torch.dtype) -> None:
        self._fp4, config = fp4, layer.moe_config
        self.hidden, self._full_width = config.hidden_dim_unpadded, config.intermediate_size
        self._rank, ranks = config.tp_rank, config.tp_size
        self.width = -(-self._full_width // (fp4.group * ranks)) * fp4.group
        if self.hidden % fp4.group or self._full_width % fp4.group:
            raise ValueError(
                f"{layer.layer_name} has hidden size {self.hidden} and width {self._full_width}, "
                f"but {fp4.name} needs multiples of {fp4.group}. {REMEDY}"
            )
        names = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        self._prefix, self._names = layer.layer_name, dict(zip(_PLACES, names, strict=True))
        local_ids = (
            range(config.num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        )
        self._local_ids = {expert: index for expert, index in enumerate(local_ids) if index >= 0}

        count = config.num_local_experts
        self._stored: list[str] = []
        for stack, (rows, inputs, parts) in {
            "w13": (2 * self.width, self.hidden, 2),
            "w2": (self.hidden, self.width, 1),
        }.items():
            tensors = {
                fp4.codes: torch.zeros(count, rows, inputs // 2, dtype=torch.uint8),
                "weight_scale": torch.zeros(count, rows, inputs // fp4.group, dtype=torch.uint8),
            }
            if fp4.global_scale:
                tensors[fp4.global_scale] = torch.zeros(count, parts, dtype=torch.float32)
            if config.has_bias:
                tensors["bias"] = torch.zeros(count, rows, dtype=dtype)
            self._required = list(tensors)
            # vLLM needs a parameter for every stored tensor, also for those that are not kept.
            for kind in filter(None, (fp4.input_scale, "weight_scale_inv")):
                tensors[kind] = torch.empty(0)
            for kind, tensor in tensors.items():
                self._add(layer, stack, kind, tensor)
        self._arrived: set[tuple[int, str, str]] = set()

    def _add(self, layer: Any, stack: str, kind: str, tensor: Tensor) -> None:
        def load(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if kind == "weight_scale_inv":  # a multiplier too, despite its name
                param = getattr(layer, f"{stack}_weight_scale")
            return self._load(kind.removesuffix("_inv"), param, loaded_weight, shard_id, expert_id)

        parameter = nn.Parameter(tensor, requires_grad=False)
        set_weight_attrs(parameter, {"weight_loader": load})
        layer.register_parameter(f"{stack}_{kind}", parameter)
        self._stored.append(f"{stack}_{kind}")

    def _name(self, expert: int, shard: str, kind: str) -> str:
        return f"{self._prefix}.{expert}.{self._names[shard]}.{kind}"

    def _load(self, kind: str, parameter: Tensor, tensor: Tensor, shard: str, expert: int) -> bool:
        if kind == self._fp4.codes and tensor.dim() == 3:
            raise unsupported(f"the stacked experts of {self._prefix}")
        if expert not in self._local_ids:
            return False
        if kind == self._fp4.input_scale:  # inputs stay in 16 bits
            return True
        name, fp4, is_down = self._name(expert, shard, kind), self._fp4, shard == "w2"
        rows, inputs = (self.hidden, self._full_width)[:: 1 if is_down else -1]
        target = parameter.data[self._local_ids[expert], _PLACES[shard][1]]
        if kind == fp4.global_scale:
            tensor = fp4.multiplier(name, tensor)[None]
        elif kind == "bias":
            tensor = fp4.check_bias(name, tensor, rows)
            # The ranks' outputs are added up, so only one may add the last bias.
            tensor = tensor * (self._rank == 0) if is_down else self._own_part(tensor, target, 0)
        else:
            check = fp4.check_codes if kind == fp4.codes else fp4.check_scales
            tensor = check(name, tensor, rows, inputs).view(torch.uint8)
            tensor = self._own_part(tensor, target, int(is_down))
        target[tuple(map(slice, tensor.shape))].copy_(tensor)
        self._arrived.add((expert, shard, kind))
        return True

    def _own_part(self, tensor: Tensor, target: Tensor, dim: int) -> Tensor:
        size = target.shape[dim]
        return tensor[(slice(None),) * dim + (slice(self._rank * size, (self._rank + 1) * size),)]

    def finish(self, layer: Any, is_dummy: bool) -> tuple[Projection, Projection]:
        """Takes the parameters off the layer, and returns the gate-up and down projections."""
        awaited = (
            (e, s, kind) for e in self._local_ids for s in _PLACES for kind in self._required
        )
        missing = next((tensor for tensor in awaited if tensor not in self._arrived), None)
        if missing and not is_dummy:
            raise ValueError(f"The checkpoint lacks {self._name(*missing)}. {REMEDY}")
        self._arrived.clear()  # for a reload
        loaded = {name: getattr(layer, name).data for name in self._stored}
        for name in loaded:
            delattr(layer, name)

        def projection(stack: str, parts: int) -> Projection:
            codes, scales = loaded[f"{stack}_{self._fp4.codes}"], loaded[f"{stack}_weight_scale"]
            ones = codes.new_ones(len(codes), parts, dtype=torch.float32)
            factors = loaded.get(f"{stack}_{self._fp4.global_scale}", ones)
            if is_dummy:
                factors = ones * random_fp4(self._fp4, codes, scales)
            return Projection(codes, scales, factors, loaded.get(f"{stack}_bias"))

        return projection("w13", 2), projection("w2", 1)
