"""vLLM's Qwen3-MoE, with fused kernels for steps of a few tokens."""

from typing import Any

import torch
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.qwen3_moe import Qwen3MoeModel

from vllm_loop_plugin.base.contracts import agrees
from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.kernels.dense.few_tokens import MOST_TOKENS, linear
from vllm_loop_plugin.kernels.fusion import Fusion
from vllm_loop_plugin.speech.kernels.talker import attention, experts
from vllm_loop_plugin.speech.kernels.talker.reference import Experts
from vllm_loop_plugin.speech.talker.fusing import head_norms_of, is_plain, norm_of, why_not_fusable

# Beyond this, rows share enough experts for vLLM's grouped kernels to win.
_MOST_EXPERT_ROWS = 8


def warm_up_sizes(most_tokens: int) -> set[int]:
    """vLLM's expert kernel is compiled for each range of token counts, and again for counts that
    are no multiple of 8. vLLM's own warm-up meets only some of these.
    """
    shifts = range(most_tokens.bit_length())
    ends = {min(n << shift, most_tokens) for n in (8, 12) for shift in shifts}
    return {*ends, *(max(end - 1, 1) for end in ends)}


def _rotate(attn: Any, qkv: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The queries and keys, normed and rotated."""
    axes = positions, attn.rotary_emb.mrope_section, attn.rotary_emb.cos_sin_cache
    return attention.apply_rope(qkv, attn.num_kv_heads, *axes, head_norms_of(attn))


@support_torch_compile(
    dynamic_arg_dims={"input_ids": 0, "positions": -1, "inputs_embeds": 0}  # positions: [3, rows]
)
class Backbone(Qwen3MoeModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.aux_hidden_state_layers = tuple(sorted(set(self.config.capture_layers)))
        self._engine_config = vllm_config
        self._can_fuse = False

    def fuse_if_possible(self) -> None:
        """Call it once the weights are loaded."""
        why_not = self._why_not_fusable() or self._find_fault()
        self._can_fuse = tuned_paths(self._engine_config).choose("fused backbone", why_not)

    @torch.inference_mode()
    def warm_up_experts(self) -> None:
        """Keeps Triton's compiler out of requests, where it would stall all streams."""
        for tokens in warm_up_sizes(self._engine_config.scheduler_config.max_num_batched_tokens):
            with set_forward_context(None, self._engine_config, num_tokens=tokens):
                self.layers[0].mlp(self.norm.weight.expand(tokens, -1).contiguous())

    def fuses(self, rows: torch.Tensor) -> bool:
        return self._can_fuse and len(rows) <= MOST_TOKENS

    def fused(self, positions: torch.Tensor, x: torch.Tensor) -> Any:
        """Returns what `forward` does."""
        states = [x]
        for layer in self.layers:
            attn = layer.self_attn
            qkv = linear(x, attn.qkv_proj.weight, Fusion(norm=norm_of(layer.input_layernorm)))
            q, k = _rotate(attn, qkv, positions).split([attn.q_size, attn.kv_size], 1)
            attended = attn.attn(q, k, qkv[:, -attn.kv_size :])
            x = linear(attended, attn.o_proj.weight, Fusion(output_residual=x))
            if len(x) <= _MOST_EXPERT_ROWS:
                x = self._add_experts(layer, x)
            else:
                x = x + layer.mlp(layer.post_attention_layernorm(x))
            states.append(x)
        captured = [states[layer] for layer in self.aux_hidden_state_layers]
        return (self.norm(x), captured) if captured else self.norm(x)

    def _add_experts(self, layer: Any, x: torch.Tensor) -> torch.Tensor:
        norm = norm_of(layer.post_attention_layernorm)
        logits = linear(x, layer.mlp.gate.weight, Fusion(norm=norm), dtype=torch.float32)
        return experts.experts(x, norm, logits, self._experts_of(layer.mlp))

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

    def _why_not_fusable(self) -> str | None:
        config, compilation = self._engine_config, self._engine_config.compilation_config
        attentions = [layer.self_attn for layer in self.layers]
        mlps = [layer.mlp for layer in self.layers]
        linears = [
            *(projection for attn in attentions for projection in (attn.qkv_proj, attn.o_proj)),
            *(mlp.gate for mlp in mlps),
        ]
        if reason := why_not_fusable(linears, config):
            return reason
        methods = (mlp.experts.routed_experts.quant_method for mlp in mlps)
        backends = {getattr(getattr(m, "unquantized_backend", None), "name", "") for m in methods}
        if backends != {"TRITON"}:  # the others reorder the weights
            return "it needs unquantized experts on --moe-backend triton"
        is_hooked = any("forward" in vars(layer) for layer in self.layers)
        is_offloaded = is_hooked or config.offload_config.prefetch.offload_group_size
        return first_reason(
            (config.parallel_config.data_parallel_size > 1, "the engine is data-parallel"),
            (is_offloaded, "offloading fetches each layer's weights in its `forward`"),
            (compilation.mode != CompilationMode.NONE, "the model is compiled by torch.compile"),
            (compilation.cudagraph_mode.has_piecewise_cudagraphs(), "CUDA graphs are piecewise"),
            (not all(map(self._fits, self.layers)), "its kernels need the published sizes"),
        )

    def _fits(self, layer: Any) -> bool:
        shared = layer.mlp.shared_expert
        return (
            self.config.norm_topk_prob
            and layer.self_attn.head_dim.bit_count() == 1
            and shared is not None
            and all(map(is_plain, [shared.gate_up_proj, shared.down_proj]))
            and experts.fits(self._experts_of(layer.mlp))
        )

    def _find_fault(self) -> str | None:
        """The fused kernels read vLLM's RoPE table and experts. Checks them on one layer."""
        layer, attn, rows = self.layers[0], self.layers[0].self_attn, _MOST_EXPERT_ROWS
        like, widths = self.norm.weight, (self.config.hidden_size, attn.q_size + 2 * attn.kv_size)
        generator = torch.Generator(like.device).manual_seed(0)
        x, qkv = (like.new_empty(rows, n).normal_(generator=generator) for n in widths)
        positions = torch.randint(64, (3, rows), generator=generator, device=like.device)

        parts = qkv.split([attn.q_size, attn.kv_size, attn.kv_size], 1)
        q, k = (
            norm(part.reshape(rows, -1, attn.head_dim)).flatten(1)
            for norm, part in zip((attn.q_norm, attn.k_norm), parts, strict=False)
        )
        rotated = torch.cat(attn.rotary_emb(positions, q, k), 1)
        if not agrees(_rotate(attn, qkv, positions), rotated, 0.03):
            return "vLLM has changed its rotary table"

        x /= 64  # so that the sum is mostly the experts' part
        with set_forward_context(None, self._engine_config, num_tokens=rows):
            expected = x + layer.mlp(layer.post_attention_layernorm(x))
        # Where two experts nearly tie, rounding may choose either. Another layout spoils every row.
        pairs = zip(self._add_experts(layer, x), expected, strict=True)
        matching = sum(agrees(*pair, 0.03) for pair in pairs)
        return None if matching >= rows // 4 else "vLLM has changed the layout of its experts"
