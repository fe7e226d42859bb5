"""vLLM's method for a layer of FP4 experts."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_loop_plugin import compat
from vllm_loop_plugin.kernels.experts import few_tokens, humming, marlin, reference
from vllm_loop_plugin.kernels.experts.reference import Activation, Experts, Projection, Routing
from vllm_loop_plugin.kernels.fp4 import humming_layout
from vllm_loop_plugin.kernels.fp4.linear import find_fault
from vllm_loop_plugin.kernels.fp4.reference import NVFP4_GROUP
from vllm_loop_plugin.quantization.backends import Backend, choose_expert_backend
from vllm_loop_plugin.quantization.expert_loading import ExpertLoader
from vllm_loop_plugin.quantization.formats import Fp4Format, unsupported
from vllm_loop_plugin.quantization.linear import current_situation

logger = compat.get_logger(__name__)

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
        self._names = (fp4.codes, "weight_scale", "factors", "bias", "common_factors")
        self._is_dummy = config.load_config.load_format == "dummy"
        self._situation = current_situation(fp4.name, layer.params_dtype)
        self.backend = choose_expert_backend(self._situation, config.kernel_config.moe_backend)

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **_: Any) -> None:
        self._dtype, self._loader = params_dtype, ExpertLoader(layer, self.fp4, params_dtype)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def _describe(self, gate_up: Projection, down: Projection) -> Experts:
        sizes = (self._loader.hidden, self._loader.width, self.fp4.group)
        return Experts(gate_up, down, self._activation, *sizes)

    def process_weights_after_loading(self, layer: Any) -> None:
        experts = self._pack(self._describe(*self._loader.finish(layer, self._is_dummy)), layer)
        for stack, projection in (("w13", experts.gate_up), ("w2", experts.down)):
            for name, tensor in zip(self._names, projection, strict=True):
                parameter = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
                layer.register_parameter(f"{stack}_{name}", parameter)
        logger.info_once("loop_fp4 runs %s experts on %s.", self.fp4.name, self.backend.value)

        # Every kernel is compiled now, whatever sizes vLLM's warm-up has.
        device, top_k = experts.down.codes.device, layer.top_k
        for tokens in (1, 64) if self.backend is not Backend.REFERENCE else ():
            ids = torch.zeros(tokens, top_k, dtype=torch.int32, device=device)
            x = torch.zeros(tokens, experts.hidden, dtype=self._dtype, device=device)
            self.apply(layer, x, ids.float(), ids + torch.arange(top_k, device=device))

    def _pack(self, experts: Experts, layer: Any) -> Experts:
        device, group = experts.down.codes.device, experts.group
        if self.backend is Backend.MARLIN:
            if group != NVFP4_GROUP and self._dtype != torch.bfloat16:
                raise unsupported("MXFP4 experts on Marlin without --dtype bfloat16")
            if group == NVFP4_GROUP and any(
                marlin.loses_scales(p, self._dtype) for p in experts[:2]
            ):
                logger.warning_once("Marlin zeroes some block scales. Humming would keep them.")
            return marlin.pack(experts, self._dtype)
        if self.backend is Backend.REFERENCE:
            return experts
        try:
            experts = humming.pack(experts, self._dtype)
        except humming_layout.ScalesOutOfRangeError as error:
            raise ValueError(f"In {layer.layer_name}, {error}. Use --dtype bfloat16.") from None
        layer.register_buffer("locks", humming_layout.new_locks(device), persistent=False)
        if self.backend is Backend.HOPPER and (fault := find_fault(group, self._dtype, device)):
            logger.warning_once("loop_fp4 cannot use its own kernels: %s.", fault)
            self.backend = Backend.HUMMING
        return experts

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """vLLM runs any shared experts itself."""
        if len(x) == 0:
            return torch.empty_like(x)
        if layer.apply_router_weight_on_input:  # only with one expert for each token
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        gate_up, down = (
            Projection(*(getattr(layer, f"{stack}_{name}") for name in self._names))
            for stack in ("w13", "w2")
        )
        ids, weights = topk_ids.int().contiguous(), topk_weights.float().contiguous()
        problem = (
            x.contiguous(),
            self._describe(gate_up, down),
            Routing(ids, weights, layer.expert_map),
        )
        if self.backend is Backend.REFERENCE:
            return reference.mix(*problem)
        if self.backend is Backend.MARLIN:
            return marlin.mix(*problem)
        if self.backend is Backend.HOPPER and len(x) <= few_tokens.MOST_TOKENS:
            return few_tokens.mix(*problem)
        return humming.mix(*problem, layer.locks, self._situation.batch_invariant)
