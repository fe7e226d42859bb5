"""vLLM's config for the format. This module is imported in every process, so it imports little."""

from typing import Any

import torch
from typing_extensions import override

from vllm_loop_plugin.quantization import NUNCHAKU
from vllm_loop_plugin.quantization.base import FourBitConfig
from vllm_loop_plugin.quantization.fp4.formats import REMEDY, split_layer
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat, Scheme
from vllm_loop_plugin.quantization.svdquant.tensors import check_kinds


class NunchakuConfig(FourBitConfig):
    method_name = NUNCHAKU

    def __init__(self, stored: NunchakuFormat) -> None:
        super().__init__()
        self._format = stored

    @staticmethod
    @override
    def get_config_filenames() -> list[str]:
        """Asked only if config.json has no `quantization_config`."""
        raise ValueError(
            f"--quantization is {NUNCHAKU}, but the checkpoint is not quantized. Remove the flag, "
            "or make a checkpoint with `vllm-loop quantize`."
        )

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> "NunchakuConfig":
        return cls(NunchakuFormat.parse(config))

    @override
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from vllm_loop_plugin.quantization.svdquant.linear import NunchakuLinearMethod

        if isinstance(layer, RoutedExperts):
            if self._format.scheme(*self._on_disk.names(f"{prefix}.0.{layer.ckpt_down_proj_name}")):
                raise ValueError(
                    f"The quantization config covers the experts {prefix}, which {NUNCHAKU} cannot "
                    "run. Keep them unquantized, and list them in quantization_config.ignore."
                )
            return None
        if not isinstance(layer, LinearBase):
            self._check(prefix, None)
            return None
        parts = [prefix] if self._on_disk.kinds(prefix) else self._parts(prefix)
        scheme = self._scheme(prefix, parts)
        for part in parts:
            self._check(part, scheme, layer.has_bias)
        if scheme is None:
            return UnquantizedLinearMethod()
        names = [self._on_disk.names(part)[-1] for part in parts]
        return NunchakuLinearMethod(scheme, self._format.rank, names)

    def _scheme(self, prefix: str, parts: list[str]) -> Scheme | None:
        schemes = {part: self._format.scheme(*self._on_disk.names(part)) for part in parts}
        if len(set(schemes.values())) > 1:
            kinds = ", ".join(
                f"{p} is {s.value if s else 'unquantized'}" for p, s in schemes.items()
            )
            raise split_layer(prefix, kinds)
        return schemes[parts[0]]

    def _check(self, part: str, scheme: Scheme | None, has_bias: bool = False) -> None:
        """Checks the names of a layer's tensors, before any of them is read."""
        name, kinds = self._on_disk.names(part)[-1], self._on_disk.kinds(part)
        if scheme is not None and kinds:
            check_kinds(name, kinds, scheme, has_bias)
        elif "qweight" in kinds:
            raise ValueError(
                f"The checkpoint has {name}.qweight, but that layer is unquantized: the config "
                f"ignores it, or it is no linear layer of the decoder. {REMEDY}"
            )
