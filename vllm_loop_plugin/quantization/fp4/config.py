"""`--quantization loop_fp4`. This module is imported in every process, so it imports little."""

from typing import Any

import torch
from typing_extensions import override

from vllm_loop_plugin.checkpoint.tied_head import ties_head
from vllm_loop_plugin.quantization import LOOP_FP4
from vllm_loop_plugin.quantization.base import FourBitConfig
from vllm_loop_plugin.quantization.fp4.formats import Fp4Format
from vllm_loop_plugin.quantization.fp4.producers import dialects, modelopt
from vllm_loop_plugin.quantization.fp4.producers.experts_only import ExpertsOnly


class LoopFp4Config(FourBitConfig):
    """FP4 linear layers and experts get the plugin's methods, and all other layers get vLLM's."""

    method_name = LOOP_FP4

    def __init__(self, dialect: dialects.Dialect) -> None:
        super().__init__()
        self._dialect = dialect
        self.weight_block_size = dialect.config.get("weight_block_size")  # DeepSeek-V4 reads it
        # Where only experts are FP4, one config of vLLM's serves all other layers.
        is_experts_only = isinstance(dialect, ExpertsOnly)
        self._upstream = dialect.upstream_config("", None) if is_experts_only else None
        if not isinstance(dialect, modelopt.ModelOpt):  # attention layers look for this
            self.kv_cache_scheme = dialect.config.get("kv_cache_scheme")

    @staticmethod
    @override
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    @override
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        return LOOP_FP4 if user_quant == LOOP_FP4 else None

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> "LoopFp4Config":
        dialect = dialects.read_dialect(config)
        assert dialect is not None, "`LoopFp4.select` has checked the config"
        return cls(dialect)

    @override
    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        if self._upstream is not None:
            self._upstream.apply_vllm_mapper(hf_to_vllm_mapper)

    @override
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from vllm_loop_plugin.quantization.fp4.experts import Fp4ExpertsMethod

        scheme = None
        if isinstance(layer, RoutedExperts):
            names = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
            parts = [f"{prefix}.0.{name}" for name in names if name]
            scheme = self._scheme(prefix, parts)
            if scheme is None:
                self._on_disk.check(parts, is_quantized=False)
            if isinstance(scheme, Fp4Format):
                return Fp4ExpertsMethod(scheme, layer)
        elif self._upstream is not None:
            self._upstream.packed_modules_mapping = self.packed_modules_mapping
            return self._upstream.get_quant_method(layer, prefix)
        elif isinstance(layer, ParallelLMHead) and self._hf_config and ties_head(self._hf_config):
            self._on_disk.check([prefix], is_quantized=False)
        elif isinstance(layer, LinearBase | ParallelLMHead):
            return self._linear_method(layer, prefix, isinstance(layer, LinearBase))
        elif self._on_disk.has_scales(prefix):  # an embedding
            scheme = self._scheme(prefix, [prefix])
        if scheme is not None or isinstance(layer, AttentionLayerBase):
            return self._dialect.upstream_config(prefix, scheme).get_quant_method(layer, prefix)
        return None

    def _linear_method(self, layer: torch.nn.Module, prefix: str, needs_method: bool) -> Any:
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod

        from vllm_loop_plugin.quantization.fp4.linear import Fp4LinearMethod

        parts = self._parts(prefix)
        present = self._on_disk.present(parts)
        scheme = self._scheme(prefix, present)
        method = None
        if isinstance(scheme, Fp4Format):
            method = Fp4LinearMethod(scheme, [self._on_disk.names(part)[-1] for part in parts])
        elif scheme is not None:
            method = self._dialect.upstream_config(prefix, scheme).get_quant_method(layer, prefix)
        is_quantized = not isinstance(method, UnquantizedLinearMethod | None)
        self._on_disk.check([prefix, *present], is_quantized, getattr(layer, "has_bias", False))
        return method or (UnquantizedLinearMethod() if needs_method else None)

    def _scheme(self, prefix: str, parts: list[str]) -> Any:
        if all(map(self._on_disk.is_unquantized_anyway, parts)):
            return None
        spelt = {part: self._on_disk.names(part) for part in parts}
        return dialects.scheme_of_layer(self._dialect, self._on_disk.names(prefix), spelt)
