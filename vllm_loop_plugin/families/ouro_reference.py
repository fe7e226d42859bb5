"""Ouro around transformers' Qwen2, for `vllm-loop quantize`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.loop.plan import Plan, Visit
from vllm_loop_plugin.loop.reference import NormedPasses, State


class _Layer(nn.Module):
    def __init__(self, qwen2_layer: Any, config: PreTrainedConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = qwen2_layer.self_attn, qwen2_layer.mlp
        for linear in (self.self_attn.q_proj, self.self_attn.k_proj, self.self_attn.v_proj):
            linear.bias = None
        self.input_layernorm = qwen2_layer.input_layernorm
        self.post_attention_layernorm = qwen2_layer.post_attention_layernorm
        self.input_layernorm_2 = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        x = x + self.input_layernorm_2(self.self_attn(self.input_layernorm(x), **kwargs)[0])
        return x + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(x)))


class OuroReference(NormedPasses):
    """With a `threshold`, the state also holds each token's probability of not having left
    ("stays"), and the output of the pass after which it left ("at_exit").
    """

    def __init__(self, config: PreTrainedConfig, plan: Plan, threshold: float | None) -> None:
        super().__init__(config, plan)
        self.early_exit_gate, self._threshold = nn.Linear(config.hidden_size, 1), threshold

    @override
    def stored_layer(self, layer: Any, index: int) -> nn.Module:
        return _Layer(layer, self.config)

    @override
    def before(self, visit: Visit, state: State) -> State:
        normed = super().before(visit, state)
        if self._threshold is None or not self.follows_a_pass(visit):
            return normed
        stays = state.get("stays", 1) * (1 - self.early_exit_gate(normed["hidden"]).sigmoid())
        return normed | {"stays": stays, "at_exit": self.output(state)}

    @override
    def output(self, state: State) -> Tensor:
        if self._threshold is None or "stays" not in state:
            return state["hidden"]
        return torch.where(1 - state["stays"] < self._threshold, state["hidden"], state["at_exit"])
