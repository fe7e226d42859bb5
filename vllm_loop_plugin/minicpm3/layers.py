"""MiniCPM3's decoder layer. Like vLLM's others, it leaves its last residual add to the next."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.minicpm3 import MiniCPM3DecoderLayer

from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.kernels.dense import few_tokens
from vllm_loop_plugin.kernels.dense.linear import normed_linear, scaled_linear
from vllm_loop_plugin.kernels.runtime.support import why_no_cuda_kernels
from vllm_loop_plugin.minicpm3.attention import MiniCPM3Attention, fuses_inputs
from vllm_loop_plugin.minicpm3.choice import Latent


class DecoderLayer(MiniCPM3DecoderLayer):
    def __init__(self, latent: Latent | None, config: Any, *args: Any, prefix: str) -> None:
        self.latent = latent
        super().__init__(config, *args, prefix=prefix)
        self.update_scale = config.scale_depth / config.num_hidden_layers**0.5

    @override
    def _init_attn_block(self) -> None:
        self.input_layernorm = RMSNorm(self.hidden_size, self.config.rms_norm_eps)
        configs = (self.config, self.cache_config, self.quant_config)
        self.self_attn = MiniCPM3Attention(*configs, self.latent, f"{self.prefix}.self_attn")

    @override
    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        residual = hidden_states if residual is None else residual + hidden_states
        update = self.self_attn(positions, self.input_layernorm(residual))
        residual = residual + self.update_scale * update
        return self.update_scale * self.mlp(self.post_attention_layernorm(residual)), residual


def _normed(
    x: Tensor, residual: Tensor | None, norm: Any, linear: Any, *, gated: bool = False
) -> tuple[Tensor, Tensor]:
    operands = (norm.weight, norm.variance_epsilon, linear.weight)
    y, total = normed_linear(x, residual, *operands, gated=gated)
    return y, x if residual is None else total


class FusedLayer(DecoderLayer):
    """With a few tokens, each norm, residual add, scale and activation is fused into a GEMM."""

    @override
    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        attention, mlp, scale = self.self_attn, self.mlp, self.update_scale
        both, residual = _normed(
            hidden_states, residual, self.input_layernorm, attention.fused_qkv_a_proj
        )
        q, row = both[:, : attention.q_rank], both[:, attention.q_rank :]
        q, _ = _normed(q, None, attention.q_a_layernorm, attention.q_b_proj)
        update = scaled_linear(attention.attend(q, row, positions), attention.o_proj.weight, scale)
        inner, residual = _normed(
            update, residual, self.post_attention_layernorm, mlp.gate_up_proj, gated=True
        )
        return scaled_linear(inner, mlp.down_proj.weight, scale), residual


def layer_class(config: Any, quant_config: Any, latent: Latent | None) -> type[DecoderLayer]:
    engine, hidden, width = get_current_vllm_config(), config.hidden_size, config.intermediate_size
    attended = config.num_attention_heads * config.v_head_dim
    fits = few_tokens.most_tokens(width, hidden, gated=True) and all(
        few_tokens.most_tokens(hidden, inputs)
        for inputs in (width, config.q_lora_rank or 0, attended)
    )
    why_not = why_no_cuda_kernels(engine) or first_reason(
        (latent is None, "they need the latent cache"),
        (quant_config is not None, "the weights are quantized"),
        (engine.parallel_config.tensor_parallel_size > 1, "the model is split over ranks"),
        (engine.model_config.dtype != torch.bfloat16, "they need BF16"),
        (
            not (fits and fuses_inputs(config, quant_config, latent))
            or config.hidden_act != "silu"
            or getattr(config, "num_experts", 0),
            "the model's layers differ from MiniCPM3-4B's",
        ),
    )
    return FusedLayer if tuned_paths(engine).choose("fused layers", why_not) else DecoderLayer
