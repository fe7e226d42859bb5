"""Loads one layer: unpacks each tensor as it arrives, and only then shards it."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight, in_groups, to_nibbles
from vllm_loop_plugin.quantization.fp4.formats import REMEDY
from vllm_loop_plugin.quantization.linear import Shards
from vllm_loop_plugin.quantization.svdquant import tensors
from vllm_loop_plugin.quantization.svdquant.format import Scheme
from vllm_loop_plugin.quantization.svdquant.fusing import joined

_BY_INPUT = ("smooth_factor", "proj_down")  # each shard has its own
_OUTER_SCALES = ("wtscale", "wcscales")


class NunchakuLoader:
    """The parameters hold plain tensors, so that vLLM's own loader can shard them."""

    def __init__(
        self, layer: Any, scheme: Scheme, rank: int, shards: Shards, widths: list[int]
    ) -> None:
        self._scheme, self._rank, self._shards, self._widths = scheme, rank, shards, widths
        self._inputs, self._dtype = layer.input_size, layer.params_dtype
        local_inputs = self._local_inputs = shards.local_inputs
        self._first_input = 0 if local_inputs == self._inputs else layer.tp_rank * local_inputs
        self._has_bias = layer.has_bias or scheme is Scheme.UNSIGNED_INT4
        self._arrived: set[tuple[str, Any]] = set()
        if local_inputs != self._inputs:
            shards.require_whole_groups(scheme.value, scheme.group)

        n, groups, dtype = sum(widths), -(-local_inputs // scheme.group), self._dtype
        words = tensors.code_type(scheme)
        by_row, matrix = {"output_dim": 0}, {"output_dim": 0, "input_dim": 1}
        plain: dict[str, tuple[tuple[int, ...], torch.dtype, dict[str, int]]] = {
            "qweight": ((n, groups * scheme.group // (2 * words.itemsize)), words, matrix),
            "wscales": ((n, groups), torch.float8_e4m3fn if scheme.group == 16 else dtype, matrix),
            "wzeros": ((n, groups), dtype, matrix),
            "proj_up": ((n, rank), dtype, by_row),
            "proj_down": ((len(widths), rank, local_inputs), dtype, {}),
            "smooth_factor": ((len(widths), local_inputs), dtype, {}),
            **dict.fromkeys(_OUTER_SCALES, ((n,), torch.float32, by_row)),
        }
        self._names = [name for name in tensors.known_names(scheme) if name != "bias"]
        self._kinds = [name for name in self._names if name in plain]
        for name in self._names:  # vLLM needs a parameter even for a tensor that is not kept
            shape, kind_of_number, dims = plain.get(name, ((0,), dtype, {}))
            load, data = partial(self._load, layer, name), torch.empty(shape, dtype=kind_of_number)
            layer.register_parameter(name, shards.parameter(load, data, **dims))
        load = partial(self._load, layer, "bias")
        self._claim_bias(layer, shards.parameter(load, torch.empty(n, dtype=dtype), **by_row))

    @staticmethod
    def _claim_bias(layer: Any, bias: Any) -> None:
        """Routes the bias through this loader, since Nunchaku stores it permuted.

        vLLM registers a bias after `create_weights`. If the layer has none, it gets `bias`, so that
        a stored one is checked instead of being dropped in silence.
        """

        def register_once(name: str, own: nn.Parameter | None) -> None:
            assert name == "bias", name
            del layer.register_parameter
            layer.register_parameter(name, bias if own is None else own)

        layer.register_parameter = register_once
        if layer.has_bias:
            layer.weight_loader = bias.weight_loader  # the layer passes this on to its own bias

    def _load(
        self, layer: Any, suffix: str, parameter: Tensor, tensor: Tensor, shards: list[Any]
    ) -> None:
        kind = tensors.OLDER_NAMES.get(suffix, suffix)
        if kind == "smooth_factor_orig":
            return
        if kind != suffix:
            parameter = getattr(layer, kind)
        rows = sum(self._shards.rows[shard] for shard in shards)
        module, sizes = self._shards.module(shards[0]), (rows, self._inputs)
        tensors.check_sizes(module, self._scheme, *sizes)
        if not parameter.is_meta:
            tensor = tensor.to(parameter.device)
        name = f"{module}.{suffix}"
        values = tensors.unpack_tensor(name, kind, tensor, self._scheme, *sizes, self._rank)
        if kind == "bias" and not self._has_bias and values.any():
            raise ValueError(f"Tensor {name} is not zero, but that layer has no bias. {REMEDY}")
        if kind == "qweight":
            values = to_nibbles(in_groups(values, self._scheme.group).flatten(1))
            values = values.view(parameter.dtype)
        elif values.dtype != parameter.dtype:
            values = values.to(parameter.dtype)
            if not tensors.is_usable(kind, values):
                raise ValueError(f"Tensor {name} does not fit {self._dtype}. Use --dtype bfloat16.")

        if kind in _BY_INPUT:
            own = values.narrow(-1, self._first_input, self._local_inputs)
            for shard in shards:
                parameter.data[list(self._shards.rows).index(shard)].copy_(own)
        else:
            by_row = values.expand(rows) if kind == "wtscale" else values
            self._shards.place(parameter, by_row, shards)
        self._arrived |= {(kind, shard) for shard in shards}

    def finish(self, layer: Any, is_dummy: bool) -> list[Weight]:
        """Takes the parameters off the layer, except for a real bias.

        Returns its outputs in order, as one weight for each smoothing among the shards.
        """
        loaded = {kind: getattr(layer, kind).data for kind in self._kinds}
        arrived, self._arrived = self._arrived, set()  # for a reload
        if is_dummy:
            _fill_for_dummy(loaded, self._local_inputs)
        shards = []
        for index, ends in enumerate(pairwise(accumulate(self._widths, initial=0))):
            shard = list(self._shards.rows)[index]
            present = set(loaded) if is_dummy else {kind for kind, s in arrived if s == shard}
            if not is_dummy:
                module = self._shards.module(shard)
                tensors.check_kinds(module, present, self._scheme, self._has_bias)
            own = {
                kind: tensor[index] if kind in _BY_INPUT else tensor[slice(*ends)]
                for kind, tensor in loaded.items()
                if kind in present
            }
            codes = tensors.read_codes(own["qweight"], self._scheme)[:, : self._local_inputs]
            shards.append(replace(tensors.assemble(own, self._scheme), codes=codes))
        for name in self._names:
            delattr(layer, name)
        if not self._has_bias:
            layer.bias = None
        return joined(shards)


def _fill_for_dummy(loaded: dict[str, Tensor], inputs: int) -> None:
    """vLLM fills floats with values around zero, and gives each shard its own `proj_down`."""
    loaded["qweight"].view(torch.uint8).random_(256)
    scale = 0.01 * inputs**-0.5
    values = {"wscales": 1 if "wtscale" in loaded else scale, "wzeros": -7.5 * scale}
    for kind, value in (values | {"wtscale": scale, "wcscales": 1, "smooth_factor": 1}).items():
        if kind in loaded:
            loaded[kind].fill_(value)
    if "proj_down" in loaded:
        loaded["proj_down"][1:] = loaded["proj_down"][0]
