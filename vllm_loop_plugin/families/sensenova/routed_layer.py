"""A Qwen3.5 layer whose residual is several streams, read and written through routers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce

from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.families.sensenova.config import RouterSettings
from vllm_loop_plugin.families.sensenova.kernels.routing import fused, reference
from vllm_loop_plugin.families.sensenova.routing_paths import choose_routing_paths
from vllm_loop_plugin.loop.stages import own_stage


class Streams(NamedTuple):
    """What a routed layer returns as its residual. The next router adds the layer's output."""

    values: Tensor  # [tokens, streams, hidden]
    logits: Tensor  # [tokens, rows], from the router of the sublayer that just ran


class Router(nn.Module):
    """One sublayer's router. It stays in FP32, and is replicated on every rank."""

    def __init__(self, settings: RouterSettings, vllm_config: VllmConfig) -> None:
        super().__init__()
        width = settings.streams * vllm_config.model_config.get_hidden_size()
        self.weight = nn.Parameter(torch.empty(settings.rows, width, dtype=torch.float32), False)
        self.bias = nn.Parameter(torch.empty(settings.rows, dtype=torch.float32), False)
        self.pre_scale = settings.pre_scale
        self.iterations = settings.iterations
        self.is_fused, self.may_take_one_pass = choose_routing_paths(settings, vllm_config)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def forward(
        self, update: Tensor, residual: Streams | Tensor | None, norm: Any
    ) -> tuple[Tensor, Streams]:
        """Replaces a plain layer's fused add and RMSNorm, and returns the sublayer's input."""
        values, logits = residual if isinstance(residual, Streams) else (residual, None)
        inputs = (update, values, logits, self.weight, self.bias, norm.weight)
        settings = (norm.variance_epsilon, self.pre_scale, self.iterations)
        if self.is_fused:
            options = (self.batch_invariant, self.may_take_one_pass)
            normed, *streams = fused.route(*inputs, *settings, *options)
        else:
            normed, *streams = reference.route(*inputs, *settings)
        return normed, Streams(*streams)

    def collapse(self, update: Tensor, streams: Streams) -> Tensor:
        collapse = fused.collapse if self.is_fused else reference.collapse
        return collapse(update, streams.values, streams.logits, self.iterations)


class RoutedLayer(nn.Module):
    """Replaces one of vLLM's Qwen3.5 layers, and keeps its modules under the same names."""

    use_attn_reduce_scatter_for_moe = False  # vLLM's decoder reads this from its first layer

    def __init__(
        self, upstream: Any, index: int, settings: RouterSettings, vllm_config: VllmConfig
    ) -> None:
        super().__init__()
        self.layer_type = upstream.layer_type
        if self.layer_type == "linear_attention":
            self.linear_attn = upstream.linear_attn
        else:
            self.self_attn = upstream.self_attn
        self.mlp = upstream.mlp
        self.input_layernorm = upstream.input_layernorm
        self.post_attention_layernorm = upstream.post_attention_layernorm
        self.mhc_attn = Router(settings, vllm_config)
        self.mhc_ffn = Router(settings, vllm_config)

        self.collapses = index == settings.layers[-1]
        num_layers = vllm_config.model_config.hf_text_config.num_hidden_layers
        self.ends_stage = index == own_stage(num_layers)[-1]
        # vLLM may leave the all-reduce to the next norm, which a router now replaces.
        down_proj = upstream.mlp.down_proj
        self.outputs_are_partial = down_proj.tp_size > 1 and not down_proj.reduce_results
        self._check_against(upstream)

    def _check_against(self, upstream: Any) -> None:
        """This layer replaces vLLM's `forward`, so it must know every part of vLLM's layer."""
        parts = dict(upstream.named_children()) | dict(upstream.named_parameters(recurse=False))
        if unknown := parts.keys() - self._modules.keys():
            raise BrokenContractError(f"Qwen3.5's layer has {min(unknown)}, which routers skip")
        is_linear = self.layer_type == "linear_attention"
        output = self.linear_attn.out_proj if is_linear else self.self_attn.o_proj
        if output.tp_size > 1 and output.reduce_results == self.outputs_are_partial:
            raise BrokenContractError(
                "Qwen3.5's attention and MLP sum over ranks in different ways"
            )

    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Streams | Tensor | None
    ) -> tuple[Tensor, Streams | Tensor | None]:
        if residual is not None:
            hidden_states = self._sum_ranks(hidden_states)
        x, streams = self.mhc_attn(hidden_states, residual, self.input_layernorm)
        if self.layer_type == "linear_attention":
            update = self.linear_attn(hidden_states=x)
        else:
            update = self.self_attn(hidden_states=x, positions=positions)

        x, streams = self.mhc_ffn(self._sum_ranks(update), streams, self.post_attention_layernorm)
        update = self.mlp(x)
        if not self.collapses:
            return update, streams

        hidden_states = self.mhc_ffn.collapse(self._sum_ranks(update), streams)
        if self.ends_stage:  # the final norm, or the next stage, expects a residual to add
            return torch.zeros_like(hidden_states), hidden_states
        return hidden_states, None

    def _sum_ranks(self, output: Tensor) -> Tensor:
        return tensor_model_parallel_all_reduce(output) if self.outputs_are_partial else output
