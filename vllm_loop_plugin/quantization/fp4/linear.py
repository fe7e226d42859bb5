"""vLLM's method for an FP4 linear layer or output head."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from vllm_loop_plugin.base import compat, patches
from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.kernels.fusion import GATED
from vllm_loop_plugin.kernels.runtime.ops import aligned
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens, humming_layout, reference
from vllm_loop_plugin.kernels.w4.fp4.linear import fp4_linear, prepare_humming, prepare_own_kernels
from vllm_loop_plugin.kernels.w4.schedule import Shape
from vllm_loop_plugin.quantization.backends import Backend, choose_backend, current_context
from vllm_loop_plugin.quantization.fp4.formats import Fp4Format
from vllm_loop_plugin.quantization.fp4.linear_loading import Fp4Loader
from vllm_loop_plugin.quantization.linear import FourBitLinearMethod, Shards, set_parameters
from vllm_loop_plugin.quantization.startup import prove_backend, report_backend, sample_inputs

_PROOF_SIZE = 64  # tokens and outputs
_LARGEST_NVFP4 = 448 * 6  # in units of the global scale


class Fp4LinearMethod(FourBitLinearMethod):
    def __init__(self, fp4: Fp4Format, part_names: list[str]) -> None:
        super().__init__(part_names)
        self.fp4 = fp4
        self._factor_runs: Tensor | None = None

    def _start_loading(self, layer: Any, shards: Shards, inputs: int) -> None:
        self._context = current_context(self.fp4.name, self._dtype)
        choose_backend(self._context, can_be_w4a4=self.fp4.fp4_inputs)  # to refuse a flag early
        self._loader = Fp4Loader(layer, self.fp4, shards, sum(self._widths), inputs)

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        weight = self._loader.finish(layer, self._is_dummy)
        self._shape = Shape(*weight.shape, weight.group, self._dtype)
        input_scales = [scale for scale in self._loader.input_scales if 0 < scale < math.inf]
        can_be_w4a4 = (
            self.fp4.fp4_inputs
            and bool(input_scales or not self.fp4.input_scale)
            and len(weight.factors.unique()) == 1
        )
        self.backend = choose_backend(self._context, can_be_w4a4=can_be_w4a4)
        self._why_not = self._context.why_not_fp4_kernels(self._context.linear_backend)
        if self.backend is not Backend.REFERENCE:
            self._prepare_and_prove(layer, weight, max(input_scales, default=1.0))
        if self.backend is Backend.REFERENCE:
            self._keep(layer, weight.codes, weight.scales, weight.factors)
        if hasattr(layer, "org_vocab_size"):
            compat.let_lora_wrap(layer, self._dtype)
        self.few_tokens = few_tokens.VARIANTS[-1] if self.backend is Backend.PLUGIN else 0
        add_to_compile_key(self._vllm_config, self.backend.name)
        report_backend(self._paths, f"{self.fp4.name} linear", self.backend, self._why_not)
        self._paths.ready(layer)

    def _prepare_and_prove(
        self, layer: Any, weight: reference.Fp4Weight, input_scale: float
    ) -> None:
        """Compares some outputs of each shard, at more tokens than the few-token kernel takes."""
        x = sample_inputs(_PROOF_SIZE, weight.shape[1], self._dtype, weight.codes.device)
        if self.backend is Backend.NATIVE:  # inputs beyond their calibrated range would be clipped
            x *= min(1.0, input_scale * _LARGEST_NVFP4 / 8)
        step = -(-weight.shape[0] // _PROOF_SIZE)
        rows = (t[::step].contiguous() for t in (weight.codes, weight.scales, weight.factors))
        expected = reference.linear(x, reference.Fp4Weight(*rows))
        if self.backend is Backend.NATIVE:
            self._prepare_native(layer, weight, input_scale)
        else:
            self._pack(layer, weight)
        if self.backend is not Backend.REFERENCE:
            got = self.apply(layer, x)[:, ::step]
            prove_backend(self.backend, self._part_names[0], got, expected)

    def _keep(self, layer: nn.Module, codes: Tensor, scales: Tensor, factors: Tensor) -> None:
        # vLLM offloads parameters, and finds a layer's device, by the checkpoint's names.
        set_parameters(layer, **{self.fp4.codes: codes}, weight_scale=scales, factors=factors)

    def _pack(self, layer: nn.Module, weight: reference.Fp4Weight) -> None:
        try:
            packed = humming_layout.pack(weight, self._dtype, len(self._widths))
        except humming_layout.ScalesOutOfRangeError as error:
            self.backend, self._why_not = Backend.REFERENCE, f"in {self._part_names[0]}, {error}"
            return
        if self._factor_runs is not None and not self._factor_runs.equal(packed.factor_runs):
            raise ValueError(
                f"{self._part_names[0]} was reloaded with other global scales, but the old ones "
                "are part of the CUDA graphs. Restart the engine on the new checkpoint."
            )
        self._keep(layer, packed.codes, packed.scales, packed.factors)
        layer.register_buffer("common_factor", packed.common_factor, persistent=False)
        layer.register_buffer("locks", packed.locks, persistent=False)
        self._factor_runs = packed.factor_runs
        shape = self._shape
        if self.backend is Backend.PLUGIN:
            device = packed.codes.device
            if fault := prepare_own_kernels(shape, device, one_block_per_sm=self.one_block_per_sm):
                self.backend, self._why_not = Backend.HUMMING, fault
        patches.compile_humming_kernels_once()
        prepare_humming(packed, shape, batch_invariant=self._context.batch_invariant)

    def _prepare_native(self, layer: Any, weight: reference.Fp4Weight, input_scale: float) -> None:
        """Hands the layer to vLLM as if it had come from compressed-tensors."""
        from vllm.model_executor.layers.quantization.compressed_tensors import schemes

        layer.logical_widths, layer.params_dtype = self._widths, self._dtype
        layer.output_size_per_partition, layer.input_size_per_partition = weight.shape
        set_parameters(layer, weight_packed=weight.codes, weight_scale=weight.scales)
        if weight.group == reference.NVFP4_GROUP:
            set_parameters(
                layer,
                weight_scale=weight.scales.view(torch.float8_e4m3fn),
                weight_global_scale=1 / weight.factors[:1],
                input_global_scale=weight.factors.new_tensor([1 / input_scale]),
            )
            self._native = schemes.CompressedTensorsW4A4Fp4()
        else:
            self._native = schemes.CompressedTensorsW4A4Mxfp4()
        self._native.process_weights_after_loading(layer)

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.backend is Backend.NATIVE:
            return self._native.apply_weights(layer, x, bias)
        weight = (getattr(layer, self.fp4.codes), layer.weight_scale, layer.factors)
        if self.backend is Backend.REFERENCE:
            return reference.linear(x, reference.Fp4Weight(*weight), bias)
        assert self._factor_runs is not None
        packed = (*weight, self._factor_runs, layer.common_factor, layer.locks)
        return fp4_linear(
            x,
            *packed,
            bias,
            use_own_kernels=self.backend is Backend.PLUGIN,
            batch_invariant=self._context.batch_invariant,
            one_block_per_sm=self.one_block_per_sm,
        )

    def prepare_gate(self, layer: Any) -> bool:
        if self._shape.can_be_gated:
            options = {"one_block_per_sm": self.one_block_per_sm}
            few_tokens.compile_kernels(self._shape, GATED, layer.factors.device, **options)
        return self._shape.can_be_gated

    def apply_gated(self, layer: Any, x: Tensor) -> Tensor:
        weight = (getattr(layer, self.fp4.codes), layer.weight_scale, layer.factors)
        return few_tokens.multiply(
            aligned(x), weight, self._shape, None, GATED, one_block_per_sm=self.one_block_per_sm
        )
