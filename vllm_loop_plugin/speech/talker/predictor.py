"""The small transformer that predicts a frame's codes after the first, in one pass each."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP, Qwen3MoeModel
from vllm.model_executor.models.utils import AutoWeightsLoader

from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.kernels.dense.few_tokens import MOST_TOKENS, linear
from vllm_loop_plugin.kernels.fusion import Fusion
from vllm_loop_plugin.kernels.runtime.support import uses_gpu_kernels
from vllm_loop_plugin.speech.config import SpeechConfig
from vllm_loop_plugin.speech.kernels.talker import attention, reference
from vllm_loop_plugin.speech.talker.fusing import head_norms_of, norm_of


class FrameAttention(nn.Module):
    """Attends within one frame. vLLM's `Attention` would be given a paged cache."""

    def __init__(self, config: Any, quant_config: Any, prefix: str) -> None:
        super().__init__()
        hidden, heads, width = config.hidden_size, config.num_attention_heads, config.head_dim
        options = {"bias": config.attention_bias, "quant_config": quant_config}
        self.qkv_proj = QKVParallelLinear(
            hidden, width, heads, config.num_key_value_heads, prefix=f"{prefix}.qkv_proj", **options
        )
        self.o_proj = RowParallelLinear(heads * width, hidden, prefix=f"{prefix}.o_proj", **options)
        engine = get_current_vllm_config()
        has_kernel = uses_gpu_kernels(engine)
        if has_kernel and width.bit_count() != 1:
            why_not = "its heads' width is no power of two"
            has_kernel = tuned_paths(engine).choose("the code predictor's attention", why_not)
        self._attend = attention.attend if has_kernel else reference.attend
        self.q_norm = RMSNorm(width, config.rms_norm_eps)
        self.k_norm = RMSNorm(width, config.rms_norm_eps)

    def forward(
        self, qkv: torch.Tensor, start: int, cache: torch.Tensor, angles: torch.Tensor
    ) -> torch.Tensor:
        """The attention between the QKV projection and the output projection."""
        return self._attend(qkv, start, cache, angles, head_norms_of(self))


class PredictorLayer(nn.Module):
    def __init__(self, config: Any, quant_config: Any, prefix: str) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.input_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.self_attn = FrameAttention(config, quant_config, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.mlp = Qwen3MoeMLP(
            hidden,
            config.intermediate_size,
            config.hidden_act,
            quant_config,
            prefix=f"{prefix}.mlp",
        )

    def forward(
        self, x: torch.Tensor, start: int, cache: torch.Tensor, angles: torch.Tensor
    ) -> torch.Tensor:
        qkv, _ = self.self_attn.qkv_proj(self.input_layernorm(x))
        x = x + self.self_attn.o_proj(self.self_attn(qkv, start, cache, angles))[0]
        return x + self.mlp(self.post_attention_layernorm(x))

    def fused(
        self, x: torch.Tensor, start: int, cache: torch.Tensor, angles: torch.Tensor
    ) -> torch.Tensor:
        """Computes `forward` in five kernels."""
        attn, mlp = self.self_attn, self.mlp
        qkv = linear(x, attn.qkv_proj.weight, Fusion(norm=norm_of(self.input_layernorm)))
        attended = attn(qkv, start, cache, angles)
        x = linear(attended, attn.o_proj.weight, Fusion(output_residual=x))
        norm = norm_of(self.post_attention_layernorm)
        gated = linear(x, mlp.gate_up_proj.weight, Fusion(norm=norm, gated=True))
        return linear(gated, mlp.down_proj.weight, Fusion(output_residual=x))


class CodePredictor(nn.Module):
    def __init__(self, speech: SpeechConfig, quant_config: Any, prefix: str) -> None:
        super().__init__()
        config = self.config = SimpleNamespace(**speech.predictor)
        hidden, later_codebooks = config.hidden_size, range(speech.num_codebooks - 1)
        self.model: Any = nn.Module()
        self.model.layers = nn.ModuleList(
            PredictorLayer(config, quant_config, f"{prefix}.model.layers.{n}")
            for n in range(config.num_hidden_layers)
        )
        self.model.norm = RMSNorm(hidden, config.rms_norm_eps)
        self.model.codec_embedding = nn.ModuleList(
            VocabParallelEmbedding(config.vocab_size, hidden) for _ in later_codebooks
        )
        self.lm_head: Any = nn.ModuleList(
            ReplicatedLinear(hidden, config.vocab_size, bias=False, prefix=f"{prefix}.lm_head.{n}")
            for n in later_codebooks
        )
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies = config.rope_parameters["rope_theta"] ** -exponents
        angles = torch.arange(speech.num_codebooks)[:, None] * frequencies
        self.angles: torch.Tensor
        # [positions, head]: the cosines, then the sines
        self.register_buffer("angles", torch.cat([angles.cos(), angles.sin()], 1), persistent=False)

    def new_cache(self, requests: int, like: torch.Tensor) -> torch.Tensor:
        """[layers, keys or values, requests, heads, positions, head]"""
        heads = self.model.layers[0].self_attn.qkv_proj.num_kv_heads
        return like.new_empty(len(self.model.layers), 2, requests, heads, *self.angles.shape)

    def forward(
        self, x: torch.Tensor, start: int, cache: torch.Tensor, can_fuse: bool
    ) -> torch.Tensor:
        """`x` is [positions from `start` * requests, hidden]. Returns the logits at the end."""
        requests, is_fused = cache.shape[2], can_fuse and len(x) <= MOST_TOKENS
        head = self.lm_head[start + len(x) // requests - 2]
        for layer, layer_cache in zip(self.model.layers, cache, strict=True):
            x = (layer.fused if is_fused else layer)(x, start, layer_cache, self.angles)
        if is_fused:
            fusion = Fusion(norm=norm_of(self.model.norm))
            return linear(x[-requests:], head.weight, fusion, dtype=torch.float32)
        return head(self.model.norm(x[-requests:]))[0]

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=Qwen3MoeModel.hf_to_vllm_mapper)
