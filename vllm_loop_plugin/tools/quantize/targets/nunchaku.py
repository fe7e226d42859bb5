"""SVDQuant and AWQ in Nunchaku's layouts, which only the plugin serves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from vllm_loop_plugin.kernels.w4.svdquant.reference import INT4_GROUP, Weight, dequantize
from vllm_loop_plugin.quantization.svdquant import tensors
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat, Scheme
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.quantize.architecture import Architecture
from vllm_loop_plugin.tools.quantize.decoder import Reader
from vllm_loop_plugin.tools.quantize.rounding.awq import fit_awq
from vllm_loop_plugin.tools.quantize.rounding.svdquant import fit_svdquant
from vllm_loop_plugin.tools.quantize.targets.base import Target


class _Nunchaku(Target):
    _format: NunchakuFormat
    _scheme: Scheme

    @override
    def stored_bytes(self, outputs: int, inputs: int) -> int:
        return tensors.stored_bytes(self._scheme, outputs, inputs, self.rank)

    @override
    def pack(self, weight: Weight) -> dict[str, Tensor]:
        return tensors.pack(weight)

    @override
    def config(self, unquantized: Sequence[str], architecture: Architecture) -> dict[str, Any]:
        return replace(self._format, ignore=tuple(unquantized)).to_dict()

    @override
    def reader(self, written: Source, device: torch.device) -> Reader:
        stored = NunchakuFormat.parse(written.config["quantization_config"])

        def read(name: str, shape: torch.Size) -> Tensor:
            module, _, leaf = name.rpartition(".")
            scheme, rank = stored.scheme(module), stored.rank
            if scheme is None or f"{module}.qweight" not in written:
                return written[name]
            if leaf == "bias":
                return tensors.unpack_tensor(name, leaf, written[name], scheme, shape[0], 0, rank)
            names = {kind: f"{module}.{kind}" for kind in tensors.known_names(scheme)}
            own = {kind: written[n].to(device) for kind, n in names.items() if n in written}
            return dequantize(tensors.unpack(own, scheme, shape[0], shape[1], rank))

        return read


class SvdQuant(_Nunchaku):
    def __init__(self, precision: str, rank: int) -> None:
        self.name, self.rank = f"svdquant-{precision}", rank
        self._format = NunchakuFormat(precision, rank)
        self._scheme = Scheme.NVFP4 if precision == "nvfp4" else Scheme.INT4

    @override
    def fit(self, matrix: Tensor, hessian: Tensor, dtype: torch.dtype) -> Weight:
        return fit_svdquant(matrix, hessian, self.rank, self._scheme is Scheme.NVFP4, dtype)


class Awq(_Nunchaku):
    name, multiples = "awq", (4, INT4_GROUP)
    _format = NunchakuFormat(rank=0, awq_layers=("re:.*",), version=2)
    _scheme = Scheme.SMOOTHED_AWQ

    @override
    def fit(self, matrix: Tensor, hessian: Tensor, dtype: torch.dtype) -> Weight:
        return fit_awq(matrix, hessian, dtype)
