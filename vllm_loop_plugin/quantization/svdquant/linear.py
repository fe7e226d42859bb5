"""vLLM's method for an SVDQuant or AWQ linear layer."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.base.settings import Settings
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.kernels.w4.svdquant import cases, layout, reference
from vllm_loop_plugin.kernels.w4.svdquant.linear import (
    compile_gate,
    compile_kernels,
    gated_linear,
    svdquant_linear,
)
from vllm_loop_plugin.quantization.backends import Backend, current_context, why_no_nunchaku_kernels
from vllm_loop_plugin.quantization.linear import FourBitLinearMethod, Shards, set_parameters
from vllm_loop_plugin.quantization.svdquant.format import Scheme
from vllm_loop_plugin.quantization.svdquant.loading import NunchakuLoader
from vllm_loop_plugin.quantization.svdquant.tensors import read_codes

# vLLM offloads a parameter, and finds a layer's device, by the name that it had while loading.
_NAMES = {"codes": "qweight", "scales": "wscales"}
_PLAIN_FIELDS = ("codes", "scales", "offsets", "factors", "smoothing", "down", "up")


def _attribute(field: str, part: int) -> str:
    return _NAMES.get(field, field) + (f"_{part}" if part else "")


class NunchakuLinearMethod(FourBitLinearMethod):
    def __init__(self, scheme: Scheme, rank: int, part_names: list[str]) -> None:
        super().__init__(part_names)
        self.scheme, self._rank = scheme, rank
        self.checks_its_tensors = True  # so `expected_tensors` leaves their shapes open
        bits = Settings.of(self._vllm_config.additional_config).svdquant_activation_bits
        # Latent attention reads this layer's matrix by multiplying it with an identity.
        is_read_back = part_names[0].endswith(".kv_b_proj")
        if is_read_back and scheme is Scheme.UNSIGNED_INT4:
            raise ValueError(
                f"{part_names[0]} is in unsigned_layers, but attention needs it without a bias. "
                "Quantize the checkpoint again with signed activations for it."
            )
        if scheme is Scheme.AWQ and self._vllm_config.lora_config:
            raise ValueError(
                f"--enable-lora is set, but {part_names[0]} is AWQ of format version 1. Its "
                "smoothing was folded into the model's norms and is lost, so an adapter would give "
                "wrong results. Remove the flag, or run `vllm-loop quantize` on the original again."
            )
        self._rounds = bits == 4 and not scheme.is_awq and not is_read_back
        self._is_shifted = self._rounds and scheme is Scheme.UNSIGNED_INT4
        self._adds_shift = not self._rounds and scheme is Scheme.UNSIGNED_INT4
        self._layout: list[tuple[int, int]] = []  # outputs and rank of each GEMM

    def _start_loading(self, layer: Any, shards: Shards, inputs: int) -> None:
        context = current_context(None, self._dtype)
        self._why_not = why_no_nunchaku_kernels(context)
        self.runs_kernels, self._is_invariant = self._why_not is None, context.batch_invariant
        self._inputs = shards.local_inputs
        self._loader = NunchakuLoader(layer, self.scheme, self._rank, shards, self._widths)

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        weights = self._loader.finish(layer, self._is_dummy)
        before, self._layout = self._layout, [(len(each.codes), each.rank) for each in weights]
        if before and before != self._layout:
            raise ValueError(
                f"{self._part_names[0]} was reloaded with projections that share their smoothing "
                "or `proj_down` in another way. Restart the engine on the new checkpoint."
            )
        if self._adds_shift:
            self._keep_shift(layer, weights)
            weights = [replace(each, is_unsigned=False) for each in weights]
        self._specs = [self._spec_of(weight) for weight in weights]
        if self.runs_kernels:
            self._why_not = next(filter(None, map(self._find_fault, weights)), None)
            self.runs_kernels = self._why_not is None
        self.few_tokens = layout.MOST_TOKENS if self.runs_kernels and not self._is_invariant else 0
        for part, weight in enumerate(weights):
            self._keep(layer, part, weight)
        add_to_compile_key(self._vllm_config, f"{self.runs_kernels} {self._layout}")
        self._paths.choose(
            f"{self.scheme.value} kernels (W4A{4 if self._rounds else 16})",
            self._why_not and f"{self._why_not}. The layers run on {Backend.REFERENCE.value}",
        )
        if len(weights) > 1:
            self._paths.choose("one product for fused projections", "their smoothing differs")
        self._paths.ready(layer)

    def _keep_shift(self, layer: Any, weights: list[reference.Weight]) -> None:
        """With 16-bit activations the shift only adds a constant, which the bias mostly cancels.

        Their sum is made here, in FP32. A kernel reads its bias before the previous kernel has
        ended, so `apply` must not compute one.
        """
        zeros = layer.bias.new_zeros(self._inputs, dtype=torch.float32)
        shift = torch.cat([reference.linear(zeros, each) for each in weights])
        with_bias = (shift + layer.bias).to(self._dtype)
        set_parameters(layer, shift=shift.to(self._dtype), shift_and_bias=with_bias)

    def _spec_of(self, weight: reference.Weight) -> layout.LayerSpec:
        options = {"rounds": self._rounds, "one_block_per_sm": self.one_block_per_sm}
        return layout.spec_of(weight, self._dtype, **options)

    def _find_fault(self, weight: reference.Weight) -> str | None:
        """Compiles the kernels. vLLM has none for these formats, so their speed decides nothing."""
        spec, device = self._spec_of(weight), weight.codes.device
        try:
            compile_kernels(spec, device, batch_invariant=self._is_invariant)
        except (ImportError, RuntimeError) as error:  # NVRTC may be missing, or older than the GPU
            return f"they do not work here ({error})"
        if platform_card().is_tuned:
            return None
        options = {"rounds": self._rounds, "one_block_per_sm": self.one_block_per_sm}
        own = functools.partial(cases.cases, weight, self._dtype, None, **options)
        return self_check.verdict("nunchaku_linear", spec, own, device).fault

    def _keep(self, layer: Any, part: int, weight: reference.Weight) -> None:
        if self.runs_kernels:
            kept = layout.pack(weight, self._dtype)._asdict()
            mailbox = kept.pop("mailbox")
            layer.register_buffer(_attribute("mailbox", part), mailbox, persistent=False)
        else:
            nibbles = reference.to_nibbles(reference.in_groups(weight.codes, 2).flatten(1))
            kept = {field: getattr(weight, field) for field in _PLAIN_FIELDS} | {"codes": nibbles}
        set_parameters(layer, **{_attribute(field, part): tensor for field, tensor in kept.items()})

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._adds_shift:  # with tensor parallelism, only one rank is given the bias
            bias = layer.shift if bias is None else layer.shift_and_bias
        outputs, first = [], 0
        for part, (n, _) in enumerate(self._layout):
            own = None if bias is None else bias[first : first + n]
            outputs.append(self._multiply(layer, part, n, x, own))
            first += n
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def prepare_gate(self, layer: Any) -> bool:
        is_one_product = len(self._specs) == 1 and layer.bias is None
        return is_one_product and compile_gate(self._specs[0], self._inputs, layer.qweight.device)

    def apply_gated(self, layer: Any, x: Tensor) -> Tensor:
        kept = (getattr(layer, _attribute(field, 0)) for field in layout.Packed._fields)
        return gated_linear(x, layout.Packed(*kept), self._specs[0])

    def _multiply(self, layer: Any, part: int, n: int, x: Tensor, bias: Tensor | None) -> Tensor:
        fields = layout.Packed._fields if self.runs_kernels else _PLAIN_FIELDS
        kept = [getattr(layer, _attribute(field, part)) for field in fields]
        if self.runs_kernels:
            operands: Any = (*kept, bias)
            return svdquant_linear(
                x,
                n,
                *operands,
                rounds=self._rounds,
                is_unsigned=self._is_shifted,
                batch_invariant=self._is_invariant,
                one_block_per_sm=self.one_block_per_sm,
            )
        codes = read_codes(kept[0], self.scheme)[:, : self._inputs]
        weight = reference.Weight(codes, *kept[1:])
        weight = replace(weight, bias=bias, is_unsigned=self._is_shifted)
        return reference.linear(x, weight, 4 if self._rounds else 16)
