"""Huginn and its retrofits around transformers' Llama, for `vllm-loop quantize`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from typing_extensions import override

from vllm_loop_plugin.families.raven.config import InitValues, Kind, Sizes
from vllm_loop_plugin.families.raven.initial_state import initial_state
from vllm_loop_plugin.loop.plan import Plan, Visit
from vllm_loop_plugin.loop.reference import Reference, State

Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and sines


class _Attention(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self._kind, self._size = config.layer_kind, config.head_dim
        q, kv = config.n_heads * self._size, config.num_key_value_heads * self._size
        self._widths = [q, kv, kv]
        self.Wqkv = nn.Linear(config.n_embd, q + 2 * kv, bias=False)
        self.proj = nn.Linear(q, config.n_embd, bias=False)
        bias = torch.empty(2, 1, config.n_heads, self._size)
        self.qk_bias = nn.Parameter(bias) if config.qk_bias else None
        if self._kind == Kind.OLMO:
            self.q_norm, self.k_norm = (nn.RMSNorm(n, config.norm_eps) for n in (q, kv))

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = self.Wqkv(x).split(self._widths, dim=-1)
        if self.qk_bias is not None:
            q, k = q + self.qk_bias[0].flatten(), k + self.qk_bias[1].flatten()
        if self._kind == Kind.OLMO:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (each.unflatten(-1, (-1, self._size)).transpose(1, 2) for each in (q, k, v))
        if self._kind == Kind.HUGINN:  # it turns adjacent pairs, and Llama turns a head's halves
            q, k = (torch.cat([each[..., ::2], each[..., 1::2]], dim=-1) for each in (q, k))
        q, k = apply_rotary_pos_emb(q, k, *rotation)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class _MLP(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.fc = nn.Linear(config.n_embd, 2 * config.intermediate_size, bias=False)
        self.proj = nn.Linear(config.intermediate_size, config.n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.fc(x).chunk(2, dim=-1)
        return self.proj(functional.silu(gate) * up)


class _Layer(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self._kind, self.attn, self.mlp = config.layer_kind, _Attention(config), _MLP(config)
        for number in (1, 2, 3, 4) if self._kind == Kind.HUGINN else (1, 2):
            self.add_module(f"norm_{number}", nn.RMSNorm(config.n_embd, config.norm_eps))

    def forward(self, x: Tensor, position_embeddings: Rotation, **_: object) -> Tensor:
        norms: Any = self
        if self._kind == Kind.OLMO:
            x = x + norms.norm_1(self.attn(x, position_embeddings))
            return x + norms.norm_2(self.mlp(x))
        x = x + self.attn(norms.norm_1(x), position_embeddings)
        if self._kind == Kind.LLAMA:
            return x + self.mlp(norms.norm_2(x))
        x = norms.norm_2(x)
        return norms.norm_4(x + self.mlp(norms.norm_3(x)))


class RavenReference(Reference):
    """From the core's first pass on, the state also holds the prelude's output ("injected")."""

    decoder_prefix = "transformer."
    computed_tensors = ("freqs_cis",)

    def __init__(self, config: PreTrainedConfig, plan: Plan) -> None:
        super().__init__(config, plan)
        self._parts = Sizes.of_attributes(config).parts
        self._init = InitValues.parse("init_values", config.init_values)
        self.adapter = nn.Linear(2 * config.n_embd, config.n_embd, bias=False)
        self.ln_f = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.stored_names = {"embed_tokens": "wte", "norm": "ln_f"} | {
            f"layers.{index}": f"{part}.{number}"
            for part, layers in self._parts.items()
            for number, index in enumerate(layers)
        }

    @override
    def decoder_settings(self) -> dict[str, Any]:
        return {"rms_norm_eps": self.config.norm_eps}

    @override
    def stored_layer(self, layer: Any, index: int) -> nn.Module:
        return _Layer(self.config)

    @override
    def before(self, visit: Visit, state: State) -> State:
        x = state["hidden"]
        if visit.layer == visit.pass_index == 0:
            x = x * self._init.embed_scale
        if visit.layer == self._parts["core_block"].start:
            if visit.pass_index == 0:
                state, x = state | {"injected": x}, self._initial_state(state["tokens"])
            x = self.adapter(torch.cat([x, state["injected"]], dim=-1))
        elif visit.layer == self._parts["coda"].start:
            x = self._after_core(x)
        return state | {"hidden": x}

    @override
    def output(self, state: State) -> Tensor:
        return state["hidden"] if self._parts["coda"] else self._after_core(state["hidden"])

    def _after_core(self, x: Tensor) -> Tensor:
        return self.ln_f(x) if self.config.layer_kind == Kind.HUGINN else x

    def _initial_state(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens))
        deviation = self._init.std * self._init.embed_scale
        drawn = initial_state(tokens.flatten(), positions, self.config.n_embd, deviation)
        return drawn.unflatten(0, tokens.shape)
