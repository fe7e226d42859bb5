"""vLLM's Qwen3-MoE, with a path of fewer kernels for steps of few rows."""

from typing import Any

import torch
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.models.qwen3_moe import Qwen3MoeModel

from vllm_loop_plugin import compat
from vllm_loop_plugin.kernels.talker import attention, experts
from vllm_loop_plugin.kernels.talker.linear import MOST_ROWS, linear
from vllm_loop_plugin.kernels.talker.reference import Experts
from vllm_loop_plugin.models.talker.fusing import can_fuse, head_norms_of, is_plain, norm_of

logger = compat.get_logger(__name__)

# Beyond this, rows share enough experts for vLLM's grouped kernels to win.
_MOST_EXPERT_ROWS = 8


@support_torch_compile(
    dynamic_arg_dims={"input_ids": 0, "positions": -1, "inputs_embeds": 0}  # positions: [3, rows]
)
class Backbone(Qwen3MoeModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.aux_hidden_state_layers = tuple(sorted(set(self.config.capture_layers)))
        compilation = vllm_config.compilation_config
        self._may_fuse = (
            vllm_config.parallel_config.data_parallel_size == 1
            and not vllm_config.offload_config.prefetch.offload_group_size  # hooks `forward`
            and compilation.mode == CompilationMode.NONE
            and not compilation.cudagraph_mode.has_piecewise_cudagraphs()
        )
        self._can_fuse = False

    def fuse_if_possible(self) -> None:
        """Once the weights are loaded."""
        self._can_fuse = self._may_fuse and all(map(self._can_fuse_layer, self.layers))
        if self._can_fuse:
            logger.info("The Talker's backbone is fused for up to %d rows.", MOST_ROWS)

    def fuses(self, rows: torch.Tensor) -> bool:
        return self._can_fuse and len(rows) <= MOST_ROWS

    def fused(self, positions: torch.Tensor, x: torch.Tensor) -> Any:
        """Returns what `forward` does."""
        states = [x]
        for layer in self.layers:
            attn, rotary = layer.self_attn, layer.self_attn.rotary_emb
            qkv = linear(x, attn.qkv_proj.weight, norm_of(layer.input_layernorm))
            axes = positions, rotary.mrope_section, rotary.cos_sin_cache
            turned = attention.turn(qkv, attn.num_kv_heads, *axes, head_norms_of(attn))
            q, k = turned.split([attn.q_size, attn.kv_size], 1)
            x = linear(attn.attn(q, k, qkv[:, -attn.kv_size :]), attn.o_proj.weight, residual=x)
            norm = norm_of(layer.post_attention_layernorm)
            if len(x) <= _MOST_EXPERT_ROWS:
                logits = linear(x, layer.mlp.gate.weight, norm, dtype=torch.float32)
                x = experts.experts(x, norm, logits, self._experts_of(layer.mlp))
            else:
                x = x + layer.mlp(layer.post_attention_layernorm(x))
            states.append(x)
        captured = [states[layer] for layer in self.aux_hidden_state_layers]
        return (self.norm(x), captured) if captured else self.norm(x)

    def _experts_of(self, mlp: Any) -> Experts:
        routed, shared = mlp.experts.routed_experts, mlp.shared_expert
        return Experts(
            routed.w13_weight,
            routed.w2_weight,
            shared.gate_up_proj.weight,
            shared.down_proj.weight,
            mlp.shared_expert_gate.weight,
            self.config.num_experts_per_tok,
        )

    def _can_fuse_layer(self, layer: Any) -> bool:
        attn, mlp = layer.self_attn, layer.mlp
        # The other back ends reorder the weights.
        backend = getattr(mlp.experts.routed_experts.quant_method, "unquantized_backend", None)
        return (
            getattr(backend, "name", None) == "TRITON"
            and self.config.norm_topk_prob
            and mlp.shared_expert is not None
            and attn.head_dim.bit_count() == 1
            and can_fuse([attn.qkv_proj, attn.o_proj, mlp.gate])
            and all(map(is_plain, [mlp.shared_expert.gate_up_proj, mlp.shared_expert.down_proj]))
            and experts.fits(self._experts_of(mlp))
        )
