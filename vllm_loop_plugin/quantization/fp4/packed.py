"""An FP4 linear layer in Humming's layout, on the plugin's kernels and on Humming's."""

import functools
from typing import Any

import torch
from torch import Tensor

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import card_of, platform_card
from vllm_loop_plugin.kernels.runtime.program import load
from vllm_loop_plugin.kernels.w4.fp4 import cases, humming, humming_layout, linear
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed
from vllm_loop_plugin.kernels.w4.fp4.reference import Fp4Weight
from vllm_loop_plugin.kernels.w4.fp8.reference import row_exponents
from vllm_loop_plugin.quantization.linear import set_parameters


class PackedLayer:
    """Until a `try_` method succeeds, Humming runs all sizes. Each returns why not, if it fails."""

    def __init__(
        self,
        layer: Any,
        codes_name: str,
        weight: Fp4Weight,
        dtype: torch.dtype,
        shards: int,
        **options: Any,
    ) -> None:
        """`options` are those of `fp4_linear`. Raises `ScalesOutOfRangeError`."""
        packed = humming_layout.pack(weight, dtype, shards)
        # vLLM offloads parameters, and finds a layer's device, by the checkpoint's names.
        set_parameters(layer, **{codes_name: packed.codes}, weight_scale=packed.scales)
        set_parameters(layer, factors=packed.factors, exponents=None)
        layer.register_buffer("common_factor", packed.common_factor, persistent=False)
        layer.register_buffer("locks", packed.locks, persistent=False)
        self._codes_name, self._options, self._device = codes_name, options, packed.codes.device
        self.shape = humming_layout.packed_shape(*weight.shape, weight.group, dtype, self._device)
        self.factor_runs, self.own_tokens = packed.factor_runs, 0
        patches.compile_humming_kernels_once()

    def _packed(self, layer: Any) -> Packed:
        stored = (getattr(layer, self._codes_name), layer.weight_scale, layer.factors)
        return Packed(*stored, self.factor_runs, layer.common_factor, layer.locks)

    def _verdict(
        self, layer: Any, weight: Fp4Weight, exponents: Tensor | None
    ) -> self_check.Verdict:
        name, sizes = ("fp4", cases.FEW_TOKENS) if exponents is None else ("fp8", cases.FP8_TOKENS)
        tensors = (weight, self._packed(layer), self.shape.dtype, sizes, exponents)
        is_alone = self._options["one_block_per_sm"]
        own = functools.partial(cases.against_humming, *tensors, one_block_per_sm=is_alone)
        return self_check.verdict(f"{name}_linear", (self.shape, is_alone), own, self._device)

    def try_own_kernels(self, layer: Any, weight: Fp4Weight) -> str | None:
        if platform_card().is_tuned:
            why_not = linear.find_fault(self.shape.group, self.shape.dtype, self._device)
            self.own_tokens = 0 if why_not else linear.ALL_TOKENS
            return why_not
        verdict = self._verdict(layer, weight, None)
        self.own_tokens = verdict.most_tokens
        return verdict.why_not

    def try_fp8(self, layer: Any, weight: Fp4Weight) -> str | None:
        exponents = row_exponents(humming_layout.with_plain_scales(weight, self.shape.dtype))
        if platform_card().is_tuned:
            why_not = linear.find_fault(self.shape.group, self.shape.dtype, self._device)
        else:
            why_not = self._verdict(layer, weight, exponents).why_not
        set_parameters(layer, exponents=None if why_not else exponents)
        return why_not

    def compile_kernels(self, layer: Any, *, gated: bool = False) -> None:
        """vLLM's warm-up does not run every size, and no request should wait for a compiler."""
        card, fp8 = card_of(self._device), layer.exponents is not None
        options = {
            "fp8": fp8,
            "gated": gated,
            "one_block_per_sm": self._options["one_block_per_sm"],
        }
        load(linear.programs_for(self.shape, card, self.own_tokens, **options))
        kernels = linear.kernels_for(self.shape, card, self.own_tokens, fp8=fp8)
        if linear.Kernel.HUMMING in kernels.values():
            x = layer.factors.new_zeros(64, self.shape.k, dtype=self.shape.dtype)
            is_invariant = self._options["batch_invariant"]
            humming.multiply(x, self._packed(layer), self.shape, batch_invariant=is_invariant)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None, *, gated: bool = False) -> Tensor:
        operands: Any = (*self._packed(layer), bias, layer.exponents)
        return linear.fp4_linear(
            x, *operands, own_tokens=self.own_tokens, gated=gated, **self._options
        )
