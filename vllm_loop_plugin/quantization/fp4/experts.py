"""vLLM's method for a layer of FP4 experts."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import card_of
from vllm_loop_plugin.kernels.runtime.program import load
from vllm_loop_plugin.kernels.w4.experts import cases, few_tokens, fp8, humming, marlin, reference
from vllm_loop_plugin.kernels.w4.experts.reference import Activation, Experts, Projection, Routing
from vllm_loop_plugin.kernels.w4.fp4 import humming_layout
from vllm_loop_plugin.kernels.w4.fp4.linear import find_fault
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP
from vllm_loop_plugin.quantization.backends import Backend, choose_expert_backend, current_context
from vllm_loop_plugin.quantization.fp4.activations import FP8_PRODUCTS, wants_fp8
from vllm_loop_plugin.quantization.fp4.expert_loading import ExpertLoader
from vllm_loop_plugin.quantization.fp4.formats import Fp4Format, unsupported
from vllm_loop_plugin.quantization.linear import set_parameters
from vllm_loop_plugin.quantization.startup import (
    join_engine,
    prove_backend,
    report_backend,
)

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_ACTIVATIONS = {
    "silu": Activation(),
    "gelu_tanh": Activation(slope=_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE),
    "swigluoai": Activation(slope=1.702, offset=1.0, limit=7.0),
    "swigluoai_uninterleave": Activation(),
}


def activation_of(layer: Any) -> Activation:
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name} of {layer.layer_name}")
    given = {"limit": layer.swiglu_limit} if name != "gelu_tanh" else {}
    if name == "swigluoai_uninterleave":
        given |= {"slope": layer.swiglu_alpha, "offset": layer.swiglu_beta}
    return _ACTIVATIONS[name]._replace(**{k: float(v) for k, v in given.items() if v is not None})


class Fp4ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, fp4: Fp4Format, layer: Any) -> None:
        super().__init__(layer.moe_config)
        config, parallel = get_current_vllm_config(), layer.moe_config.moe_parallel_config
        adapted = config.lora_config and (config.lora_config.target_modules or ["experts"])
        if adapted and "experts" in adapted:
            raise unsupported("LoRA on experts (--lora-target-modules can leave them out)")
        if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
            raise unsupported(f"--all2all-backend {parallel.all2all_backend}")
        is_gathered = parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.sp_size > 1
        if self.moe.has_hash_routing and is_gathered:  # vLLM gathers the rows but not their ids
            raise unsupported("routing by token id with data, context or sequence parallelism")
        self.fp4, self._activation = fp4, activation_of(layer)
        # A `Projection`'s tensors on the layer. vLLM offloads them by the checkpoint's names.
        self._names = (fp4.codes, "weight_scale", *Projection._fields[2:])
        self._is_dummy = config.load_config.load_format == "dummy"
        self._context = current_context(fp4.name, layer.params_dtype)
        self.backend = choose_expert_backend(self._context, config.kernel_config.moe_backend)
        self._why_not = self._context.why_not_fp4_kernels(config.kernel_config.moe_backend)
        self.uses_fp8 = wants_fp8(self._context, self.backend, checkpoint_asks=fp4.fp8_inputs)
        # This never changes, since a reload must give the layer the same tensors again.
        self._packs_for_fp8 = self.uses_fp8 and self._context.card.has("wgmma")
        self._few_tokens = 0
        self._paths = join_engine(self, config)
        self._paths.wait_for(layer)

    @override
    def create_weights(self, layer: Any, *, params_dtype: torch.dtype, **_: Any) -> None:
        self._dtype, self._loader = params_dtype, ExpertLoader(layer, self.fp4, params_dtype)

    @override
    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    @property
    @override
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def _describe(self, gate_up: Projection, down: Projection) -> Experts:
        sizes = (self._loader.hidden, self._loader.width, self.fp4.group)
        return Experts(gate_up, down, self._activation, *sizes)

    @override
    def process_weights_after_loading(self, layer: Any) -> None:
        plain = self._describe(*self._loader.finish(layer, self._is_dummy))
        trials = {} if self.backend is Backend.REFERENCE else self._trials(layer, plain)
        experts = self._pack(plain, layer)
        if self.backend is Backend.PLUGIN:
            self._choose_own_kernels(layer, experts, trials)
        for stack, projection in (("w13", experts.gate_up), ("w2", experts.down)):
            tensors = zip(self._names, projection, strict=True)
            set_parameters(layer, **{f"{stack}_{name}": tensor for name, tensor in tensors})
        # This also compiles every kernel, whatever sizes vLLM's warm-up has.
        for x, routing, expected in trials.values():
            prove_backend(self.backend, layer.layer_name, self._mix(layer, x, routing), expected)
        report_backend(self._paths, f"{self.fp4.name} expert", self.backend, self._why_not)
        if self.uses_fp8:
            self._paths.choose(FP8_PRODUCTS)
        self._paths.ready(layer)

    def _trials(self, layer: Any, plain: Experts) -> dict[int, cases.Trial]:
        """Test inputs of few tokens and of many, each with the reference's result."""
        trial = functools.partial(
            cases.trial, plain, self._dtype, top_k=layer.top_k, local_ids=layer.expert_map
        )
        is_timed = self.backend is Backend.PLUGIN and not self._context.card.is_tuned
        few = cases.FEW_TOKENS if is_timed else (1,)
        return {tokens: trial(tokens, spread=True) for tokens in few} | {64: trial(64)}

    def _choose_own_kernels(
        self, layer: Any, experts: Experts, trials: dict[int, cases.Trial]
    ) -> None:
        card, device = self._context.card, experts.down.codes.device
        if card.is_tuned:
            why_not = find_fault(experts.group, self._dtype, device)
            self._few_tokens = 0 if why_not else few_tokens.MOST_TOKENS
        else:
            few = (trials[tokens] for tokens in cases.FEW_TOKENS)
            key = (experts[3:], layer.top_k, self._dtype)
            against_humming = functools.partial(cases.against_humming, few, experts, layer.locks)
            verdict = self_check.verdict("fp4_experts", key, against_humming, device)
            why_not, self._few_tokens = verdict.why_not, verdict.most_tokens
        if why_not:
            self.backend, self._why_not = Backend.HUMMING, why_not
        if self.uses_fp8:
            why_no_fp8 = why_not if card.has("wgmma") else "experts have them only on Hopper"
            self.uses_fp8 = self._paths.choose(FP8_PRODUCTS, why_no_fp8)
        if self.uses_fp8:
            load(fp8.programs_for(experts, self._dtype, card_of(device)))

    def _pack(self, experts: Experts, layer: Any) -> Experts:
        device, group = experts.down.codes.device, experts.group
        if self.backend is Backend.MARLIN:
            if group != NVFP4_GROUP and self._dtype != torch.bfloat16:
                raise unsupported("MXFP4 experts on Marlin without --dtype bfloat16")
            lossy = (marlin.loses_scales(projection, self._dtype) for projection in experts[:2])
            if group == NVFP4_GROUP and any(lossy):
                raise ValueError(
                    f"Marlin would zero the small block scales of {layer.layer_name}. Install "
                    "humming-kernels, and leave out --moe-backend marlin."
                )
            return marlin.pack(experts, self._dtype)
        if self.backend is Backend.REFERENCE:
            return experts
        patches.compile_humming_kernels_once()
        try:
            experts = humming.pack(experts, self._dtype, for_fp8=self._packs_for_fp8)
        except humming_layout.ScalesOutOfRangeError as error:
            raise ValueError(f"In {layer.layer_name}, {error}. Use --dtype bfloat16.") from None
        layer.register_buffer("locks", humming_layout.new_locks(device), persistent=False)
        return experts

    @override
    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Any = None,
    ) -> Tensor:
        """vLLM runs any shared experts itself."""
        if len(x) == 0:
            return torch.empty_like(x)
        if layer.apply_router_weight_on_input:  # only with one expert for each token
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        ids, weights = topk_ids.int().contiguous(), topk_weights.float().contiguous()
        return self._mix(layer, x.contiguous(), Routing(ids, weights, layer.expert_map))

    def _mix(self, layer: Any, x: Tensor, routing: Routing) -> Tensor:
        gate_up, down = (
            Projection(*(getattr(layer, f"{stack}_{name}") for name in self._names))
            for stack in ("w13", "w2")
        )
        problem = (x, self._describe(gate_up, down), routing)
        rounds = self.uses_fp8 and problem[1].are_busy(routing)
        if self.backend is Backend.REFERENCE:
            return reference.mix(*problem, rounds=rounds)
        if rounds:
            return fp8.mix(*problem)
        if self.backend is Backend.MARLIN:
            return marlin.mix(*problem)
        if len(x) <= self._few_tokens:
            return few_tokens.mix(*problem)
        return humming.mix(*problem, layer.locks, batch_invariant=self._context.batch_invariant)
