"""Weight-only NVFP4 in compressed-tensors' format, which vLLM and transformers also read."""

import re
from collections.abc import Sequence
from typing import Any

import compressed_tensors
import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch import Tensor, nn
from typing_extensions import override

from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP
from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight, decode
from vllm_loop_plugin.quantization import LOOP_FP4
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.quantize.architecture import Architecture
from vllm_loop_plugin.tools.quantize.decoder import Reader
from vllm_loop_plugin.tools.quantize.rounding.nvfp4 import fit_nvfp4
from vllm_loop_plugin.tools.quantize.targets.base import Target

_SCHEME = preset_name_to_scheme("NVFP4A16", ["Linear"])
_EAGER = "force_eager"  # the library would use torch.compile, which needs a C++ compiler
_ROWS_AT_ONCE = 256  # the library's packing can take over 64 bytes for each weight


class CompressedNvfp4(Target):
    name, multiples = "nvfp4", (1, NVFP4_GROUP)
    serving_flags = ("--quantization", LOOP_FP4)

    @override
    def stored_bytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // 2 + inputs // NVFP4_GROUP)

    @override
    def fit(self, matrix: Tensor, hessian: Tensor, dtype: torch.dtype) -> Weight:
        return fit_nvfp4(matrix, hessian)

    @override
    def pack(self, weight: Weight) -> dict[str, Tensor]:
        starts = range(0, len(weight.codes), _ROWS_AT_ONCE)
        parts = [_compress(weight.rows(slice(row, row + _ROWS_AT_ONCE))) for row in starts]
        by_row = ("weight_packed", "weight_scale")
        return parts[0] | {kind: torch.cat([part[kind] for part in parts]) for kind in by_row}

    @override
    def config(self, unquantized: Sequence[str], architecture: Architecture) -> dict[str, Any]:
        names = architecture.names
        # vLLM and transformers put other prefixes before these, and a tower's inner names differ.
        beside = (names.head.removesuffix("weight"), *names.towers, *names.unused)
        patterns = [rf"re:(.*\.)?{re.escape(names.outermost(prefix))}(\.|$)" for prefix in beside]
        modules = architecture.reference.named_modules()
        in_loop = [names.decoder + name for name, m in modules if isinstance(m, nn.Linear)]
        config = QuantizationConfig(
            config_groups={"group_0": _SCHEME},
            format="nvfp4-pack-quantized",
            quantization_status="compressed",
            ignore=[*patterns, *in_loop, *unquantized],
        )
        return config.to_dict() | {"version": compressed_tensors.__version__}

    @override
    def reader(self, written: Source, device: torch.device) -> Reader:
        kinds = NVFP4PackedCompressor.compression_param_names(_SCHEME)

        def read(name: str, shape: torch.Size) -> Tensor:
            if name in written:
                return written[name]
            module = name.removesuffix(".weight")
            own = {kind: written[f"{module}.{kind}"].to(device) for kind in kinds}
            # The result is BF16, and exact, since the global scale is a power of two.
            with torch.compiler.set_stance(_EAGER):
                return NVFP4PackedCompressor.decompress(own, _SCHEME)["weight"]

        return read


def _compress(weight: Weight) -> dict[str, Tensor]:
    """The library rounds the values again. That changes none, since they lie on its grid."""
    assert weight.factors is not None
    tensors = {
        "weight": decode(weight),
        "weight_scale": weight.scales.float(),
        "weight_global_scale": 1 / weight.factors[:1],
    }
    with torch.compiler.set_stance(_EAGER):
        return NVFP4PackedCompressor.compress({k: t.cpu() for k, t in tensors.items()}, _SCHEME)
