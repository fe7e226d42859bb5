"""vLLM's method for an FP4 linear layer or output head."""

import functools
import math
from typing import Any

from torch import Tensor
from typing_extensions import override

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.kernels.fusion import GATED
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.samples import sample_inputs
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens, reference
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import ScalesOutOfRangeError
from vllm_loop_plugin.kernels.w4.fp4.linear import ALL_TOKENS
from vllm_loop_plugin.kernels.w4.fp4.reference import MXFP4_GROUP, Fp4Weight
from vllm_loop_plugin.kernels.w4.fp8 import reference as fp8_reference
from vllm_loop_plugin.quantization.backends import Backend, choose_backend, current_context
from vllm_loop_plugin.quantization.fp4.activations import FP8_PRODUCTS, wants_fp8
from vllm_loop_plugin.quantization.fp4.formats import Fp4Format
from vllm_loop_plugin.quantization.fp4.linear_loading import Fp4Loader
from vllm_loop_plugin.quantization.fp4.packed import PackedLayer
from vllm_loop_plugin.quantization.fp4.w4a4 import W4A4
from vllm_loop_plugin.quantization.linear import FourBitLinearMethod, Shards, set_parameters
from vllm_loop_plugin.quantization.startup import prove_backend, report_backend

_PROOF_TOKENS = 64  # more than the few-token kernel takes, and too few for FP8
_LARGEST_NVFP4 = 448 * 6  # in units of the global scale
_MOST_THIN_OUTPUTS = 128  # such a layer gains nothing from FP8, and is often a gate or a router


class Fp4LinearMethod(FourBitLinearMethod):
    def __init__(self, fp4: Fp4Format, part_names: list[str]) -> None:
        super().__init__(part_names)
        self.fp4, self._name = fp4, part_names[0]
        self._packed: PackedLayer | None = None

    def _start_loading(self, layer: Any, shards: Shards, inputs: int) -> None:
        self._context = current_context(self.fp4.name, self._dtype)
        self._choose_backend(layer, can_be_w4a4=self.fp4.fp4_inputs)  # to refuse a flag early
        self._loader = Fp4Loader(layer, self.fp4, shards, sum(self._widths), inputs)

    def _choose_backend(self, layer: Any, *, can_be_w4a4: bool) -> None:
        context, fp4 = self._context, self.fp4
        self.backend = choose_backend(context, can_be_w4a4=can_be_w4a4)
        self._why_not = context.why_not_fp4_kernels(context.linear_backend)
        # Without FP4 tensor cores, vLLM too runs a W4A4 layer in MXFP4 with FP8 inputs.
        asks = fp4.fp8_inputs or (fp4.fp4_inputs and fp4.group == MXFP4_GROUP)
        # Latent attention reads `kv_b_proj`'s matrix by multiplying it with an identity.
        stays_exact = hasattr(layer, "org_vocab_size") or self._name.endswith(".kv_b_proj")
        is_wanted = wants_fp8(context, self.backend, checkpoint_asks=asks)
        self.uses_fp8 = is_wanted and not stays_exact and sum(self._widths) > _MOST_THIN_OUTPUTS

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        weight = self._loader.finish(layer, self._is_dummy)
        input_scales = [scale for scale in self._loader.input_scales if 0 < scale < math.inf]
        can_be_w4a4 = (
            self.fp4.fp4_inputs
            and bool(input_scales or not self.fp4.input_scale)
            and len(weight.factors.unique()) == 1
        )
        self._choose_backend(layer, can_be_w4a4=can_be_w4a4)
        if self.backend is not Backend.REFERENCE:
            self._prepare_and_prove(layer, weight, max(input_scales, default=1.0))
        if self.backend is Backend.REFERENCE:
            self._keep(layer, weight)
        if hasattr(layer, "org_vocab_size"):
            compat.let_lora_wrap(layer, self._dtype)
        choices = (self.backend.name, self.few_tokens, self.uses_fp8)
        add_to_compile_key(self._vllm_config, repr(choices))
        report_backend(self._paths, f"{self.fp4.name} linear", self.backend, self._why_not)
        if self.uses_fp8:
            self._paths.choose(FP8_PRODUCTS)
        self._paths.ready(layer)

    def _keep(self, layer: Any, weight: Fp4Weight) -> None:
        tensors = {self.fp4.codes: weight.codes, "weight_scale": weight.scales}
        set_parameters(layer, **tensors, factors=weight.factors)

    def _prepare_and_prove(self, layer: Any, weight: Fp4Weight, input_scale: float) -> None:
        x = sample_inputs(_PROOF_TOKENS, weight.shape[1], self._dtype, weight.codes.device)
        if self.backend is Backend.NATIVE:  # inputs beyond their calibrated range would be clipped
            x *= min(1.0, input_scale * _LARGEST_NVFP4 / 8)
        rows, step = weight.some_rows()
        expected = reference.linear(x, rows)
        if self.backend is Backend.NATIVE:
            self._prepare_w4a4(layer, weight, input_scale)
        else:
            self._pack(layer, weight)
        if self.backend is not Backend.REFERENCE:
            prove_backend(self.backend, self._name, self.apply(layer, x)[:, ::step], expected)

    def _pack(self, layer: Any, weight: Fp4Weight) -> None:
        try:
            packed = PackedLayer(
                *(layer, self.fp4.codes, weight, self._dtype, len(self._widths)),
                batch_invariant=self._context.batch_invariant,
                one_block_per_sm=self.one_block_per_sm,
            )
        except ScalesOutOfRangeError as error:
            self.backend, self._why_not = Backend.REFERENCE, f"in {self._name}, {error}"
            self.uses_fp8 &= self._context.activations == "fp8"  # as in `wants_fp8`
            return
        if self._packed and not self._packed.factor_runs.equal(packed.factor_runs):
            raise ValueError(
                f"{self._name} was reloaded with other global scales, but the old ones are part "
                "of the CUDA graphs. Restart the engine on the new checkpoint."
            )
        self._packed = packed
        if self.backend is Backend.PLUGIN and (why_not := packed.try_own_kernels(layer, weight)):
            self.backend, self._why_not = Backend.HUMMING, why_not
        if self.uses_fp8:
            self.uses_fp8 = self._paths.choose(FP8_PRODUCTS, packed.try_fp8(layer, weight))
        self.few_tokens = min(packed.own_tokens, few_tokens.VARIANTS[-1])
        packed.compile_kernels(layer)

    def _prepare_w4a4(self, layer: Any, weight: Fp4Weight, input_scale: float) -> None:
        own = self._w4a4 = W4A4(layer, weight, input_scale, self._widths, self._dtype)
        context = self._context
        self._why_not = context.why_not_plugin_kernels(context.linear_backend) or own.why_unreadable
        if self._why_not is None:
            cases = functools.partial(own.cases, weight)
            verdict = self_check.verdict("w4a4_linear", own.shape, cases, weight.codes.device)
            own.few_tokens = self.few_tokens = verdict.most_tokens
            self._why_not = verdict.why_not
        if self.few_tokens:
            own.compile_kernels()

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.backend is Backend.NATIVE:
            return self._w4a4.apply(x, bias)
        if self.backend is not Backend.REFERENCE and self._packed:
            return self._packed.apply(layer, x, bias)
        weight = (getattr(layer, self.fp4.codes), layer.weight_scale, layer.factors)
        if self.uses_fp8:
            return fp8_reference.rounding_large_steps(x, *weight, bias)
        return reference.linear(x, Fp4Weight(*weight), bias)

    @property
    def gated_tokens(self) -> int:
        is_packed = self.backend is Backend.PLUGIN and self._context.card.is_tuned
        return ALL_TOKENS if is_packed else self.few_tokens

    def prepare_gate(self, layer: Any) -> bool:
        packed = None if self.backend is Backend.NATIVE else self._packed
        if not (packed or self._w4a4).shape.can_be_gated:
            return False
        if packed:
            packed.compile_kernels(layer, gated=True)
        else:
            self._w4a4.compile_kernels(gated=True)
        return True

    def apply_gated(self, layer: Any, x: Tensor) -> Tensor:
        if self.backend is not Backend.NATIVE and self._packed:
            return self._packed.apply(layer, x, None, gated=True)
        return self._w4a4.with_16_bit_inputs(x, None, GATED)
