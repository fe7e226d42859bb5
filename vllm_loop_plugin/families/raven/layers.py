"""A Raven layer of each kind. It has the publisher's names, which adapters and configs use too."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from vllm_loop_plugin.families.raven.config import Kind
from vllm_loop_plugin.kernels.residual.reference import Addition
from vllm_loop_plugin.loop.fused.attention import Mixer
from vllm_loop_plugin.loop.fused.ops import Ops


def linear_options(vllm_config: VllmConfig, prefix: str) -> dict[str, Any]:
    plain = {"bias": False, "return_bias": False}
    return plain | {"quant_config": vllm_config.quant_config, "prefix": prefix}


class AllHeadsNorm(nn.Module):
    """An RMSNorm over all heads together, of which this rank has only some."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size), requires_grad=False)
        self.variance_epsilon = eps

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        ranks, shares = get_tp_group(), self.weight.view(-1, x.shape[-1])
        if ranks.world_size == 1:
            return ops.read(Addition(x), self)[0]
        # The mean of the ranks' means also holds where several ranks have copies of one KV head.
        squares = x.float().square().mean(-1, keepdim=True) / ranks.world_size
        unit = torch.rsqrt(tensor_model_parallel_all_reduce(squares) + self.variance_epsilon)
        own = shares[ranks.rank_in_group * len(shares) // ranks.world_size]
        return (x * unit * own).to(x.dtype)


class RavenAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str, cache_name: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        size, all_heads = config.head_dim, (config.n_heads, config.num_key_value_heads)
        self.Wqkv = QKVParallelLinear(
            config.n_embd, size, *all_heads, **linear_options(vllm_config, f"{prefix}.Wqkv")
        )
        self.proj = RowParallelLinear(
            config.n_heads * size, config.n_embd, **linear_options(vllm_config, f"{prefix}.proj")
        )
        heads, kv_heads = self.Wqkv.num_heads, self.Wqkv.num_kv_heads
        self._widths = [heads * size, kv_heads * size, kv_heads * size]
        self.qk_bias = None
        if config.qk_bias:
            self.qk_bias = nn.Parameter(torch.empty(2, 1, heads, size), requires_grad=False)
            set_weight_attrs(self.qk_bias, {"weight_loader": sharded_weight_loader(2)})
        self._has_norms = config.layer_kind == Kind.OLMO
        if self._has_norms:
            self.q_norm, self.k_norm = (AllHeadsNorm(n * size, config.norm_eps) for n in all_heads)
        self.rotary_emb = get_rope(
            size,
            max_position=config.max_position_embeddings,
            rope_parameters=config.rope_parameters,
            is_neox_style=config.layer_kind != Kind.HUGINN,  # Huginn turns adjacent pairs
        )
        self.attn = Attention(
            heads,
            size,
            size**-0.5,
            num_kv_heads=kv_heads,
            cache_config=vllm_config.cache_config,
            quant_config=vllm_config.quant_config,
            prefix=cache_name,
        )

    @property
    def mixer(self) -> Mixer:
        bias = None if self.qk_bias is None else self.qk_bias.flatten(1)
        return Mixer(self.rotary_emb, self.attn, bias)

    def forward(self, ops: Ops, positions: Tensor, x: Tensor) -> Tensor:
        q, k, v = self.Wqkv(x).split(self._widths, dim=-1)
        if self._has_norms:
            q, k = self.q_norm(ops, q), self.k_norm(ops, k)
        return self.proj(ops.attend(self.mixer, positions, q, k, v))


class RavenMLP(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        hidden, inner = config.n_embd, config.intermediate_size
        self.fc = MergedColumnParallelLinear(
            hidden, [inner, inner], **linear_options(vllm_config, f"{prefix}.fc")
        )
        self.proj = RowParallelLinear(
            inner, hidden, **linear_options(vllm_config, f"{prefix}.proj")
        )

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.mlp(self.fc, self.proj, x)


class RavenLayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str, cache_name: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self._kind = config.layer_kind
        self.attn = RavenAttention(vllm_config, f"{prefix}.attn", cache_name)
        self.mlp = RavenMLP(vllm_config, f"{prefix}.mlp")
        for number in (1, 2, 3, 4) if self._kind == Kind.HUGINN else (1, 2):
            self.add_module(f"norm_{number}", RMSNorm(config.n_embd, config.norm_eps))

    def forward(self, ops: Ops, positions: Tensor, stream: Addition) -> Addition:
        norms: Any = self
        attention, mlp = (
            functools.partial(self.attn, ops, positions),
            functools.partial(self.mlp, ops),
        )
        if self._kind == Kind.OLMO:
            stream = ops.sublayer(stream, attention, after=norms.norm_1)
            return ops.sublayer(stream, mlp, after=norms.norm_2)
        if self._kind == Kind.LLAMA:
            stream = ops.sublayer(stream, attention, before=norms.norm_1)
            return ops.sublayer(stream, mlp, before=norms.norm_2)
        stream = ops.sublayer(stream, attention, before=norms.norm_1, on_sum=norms.norm_2)
        return ops.sublayer(stream, mlp, before=norms.norm_3, on_sum=norms.norm_4)
