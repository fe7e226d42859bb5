"""MiniCPM3's attention, with a latent cache or with an ordinary cache of keys and values."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_loop_plugin.minicpm3.backends import backend_classes
from vllm_loop_plugin.minicpm3.choice import Latent
from vllm_loop_plugin.minicpm3.latent import LatentAttention

INNER_EPS = 1e-6  # as in the authors' code; upstream vLLM takes `rms_norm_eps`, which is 1e-5
FUSED_INPUTS = "fused_qkv_a_proj"


def fuses_inputs(config: Any, quant_config: Any, latent: Latent | None) -> bool:
    """Whether q_a_proj and kv_a_proj are one GEMM. A checkpoint may quantize only one of them."""
    return latent is not None and config.q_lora_rank is not None and quant_config is None


class MiniCPM3Attention(nn.Module):
    def __init__(
        self, config: Any, cache_config: Any, quant_config: Any, latent: Latent | None, prefix: str
    ) -> None:
        super().__init__()
        self.nope, self.rope = config.qk_nope_head_dim, config.qk_rope_head_dim
        self.q_rank, self.kv_rank = config.q_lora_rank, config.kv_lora_rank
        self.value, self.is_latent = config.v_head_dim, latent is not None
        self.is_fused = fuses_inputs(config, quant_config, latent)
        hidden, heads, key = config.hidden_size, config.num_attention_heads, self.nope + self.rope
        self.heads, row = heads // get_tensor_model_parallel_world_size(), self.kv_rank + self.rope

        def linear(name: str, kind: type, inputs: int, outputs: Any, **options: Any) -> Any:
            options |= {"bias": False, "quant_config": quant_config, "prefix": f"{prefix}.{name}"}
            return kind(inputs, outputs, **options)

        if self.is_fused:
            sizes = [self.q_rank, row]
            self.fused_qkv_a_proj = linear(
                FUSED_INPUTS, MergedColumnParallelLinear, hidden, sizes, disable_tp=True
            )
        else:
            self.kv_a_proj_with_mqa = linear("kv_a_proj_with_mqa", ReplicatedLinear, hidden, row)
            if self.q_rank is not None:
                self.q_a_proj = linear("q_a_proj", ReplicatedLinear, hidden, self.q_rank)
        if self.q_rank is None:
            self.q_proj = linear("q_proj", ColumnParallelLinear, hidden, heads * key)
        else:
            self.q_a_layernorm = RMSNorm(self.q_rank, INNER_EPS)
            self.q_b_proj = linear("q_b_proj", ColumnParallelLinear, self.q_rank, heads * key)
        self.kv_a_layernorm = RMSNorm(self.kv_rank, INNER_EPS)
        self.kv_b_proj = linear(
            "kv_b_proj", ColumnParallelLinear, self.kv_rank, heads * (self.nope + self.value)
        )
        self.o_proj = linear("o_proj", RowParallelLinear, heads * self.value, hidden)
        self.rotary_emb = get_rope(
            self.rope, config.max_position_embeddings, rope_parameters=config.rope_parameters
        )

        common = {"cache_config": cache_config, "quant_config": quant_config}
        common |= {"num_heads": self.heads, "scale": key**-0.5, "prefix": f"{prefix}.attn"}
        if latent is None:
            self.attn = Attention(head_size=key, **common)
        else:
            self.attn = LatentAttention(
                self.kv_a_layernorm,
                self.rotary_emb,
                qk_nope_head_dim=self.nope,
                qk_rope_head_dim=self.rope,
                v_head_dim=self.value,
                q_lora_rank=self.q_rank,
                kv_lora_rank=self.kv_rank,
                kv_b_proj=self.kv_b_proj,
                **common,
                **backend_classes(latent),
            )

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Queries [tokens, heads * key], and the cache's row before its norm and rotation."""
        if self.q_rank is None:
            return self.q_proj(x)[0], self.kv_a_proj_with_mqa(x)[0]
        if self.is_fused:
            q, row = self.fused_qkv_a_proj(x)[0].split([self.q_rank, self.kv_rank + self.rope], -1)
        else:
            q, row = self.q_a_proj(x)[0], self.kv_a_proj_with_mqa(x)[0]
        return self.q_b_proj(self.q_a_layernorm(q))[0], row

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return self.o_proj(self.attend(*self._project(hidden_states), positions))[0]

    def attend(self, q: Tensor, row: Tensor, positions: Tensor) -> Tensor:
        q = q.unflatten(1, (self.heads, -1))
        if self.is_latent:
            return self.attn(q, row, positions, output_shape=(q.shape[0], self.heads * self.value))
        return self._attend_expanded(q, row, positions)

    def _attend_expanded(self, q: Tensor, row: Tensor, positions: Tensor) -> Tensor:
        q_nope, q_rope = q.split([self.nope, self.rope], -1)
        latent, k_rope = row.split([self.kv_rank, self.rope], -1)
        q_rope, k_rope = self.rotary_emb(positions, q_rope.flatten(1), k_rope.contiguous())
        q = torch.cat([q_nope, q_rope.unflatten(1, (self.heads, -1))], -1)
        heads = self.kv_b_proj(self.kv_a_layernorm(latent))[0].unflatten(1, (self.heads, -1))
        k_nope, v = heads.split([self.nope, self.value], -1)
        k = torch.cat([k_nope, k_rope[:, None].expand(-1, self.heads, -1)], -1)
        v = nn.functional.pad(v, (0, k.shape[-1] - self.value))  # the kernels want one width
        mixed = self.attn(q.flatten(1), k.flatten(1), v.flatten(1))
        return mixed.unflatten(1, (self.heads, -1))[..., : self.value].flatten(1)
