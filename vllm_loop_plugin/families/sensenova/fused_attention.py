"""vLLM's gated attention layer, with its decode steps of few requests on the plugin's kernels."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

from vllm_loop_plugin.families.sensenova.kernels.attention import decode
from vllm_loop_plugin.families.sensenova.kernels.attention.reference import (
    HEAD_SIZE,
    GatedAttention,
    Requests,
)
from vllm_loop_plugin.kernels.attention.reference import Batch
from vllm_loop_plugin.kernels.attention.splits import Heads
from vllm_loop_plugin.kernels.runtime.ops import aligned
from vllm_loop_plugin.kernels.runtime.samples import Draw
from vllm_loop_plugin.loop.fused.step import (
    Trial,
    attention_trial,
    metadata_of,
    why_no_decode_attention,
)

MOST_REQUESTS = 16  # beyond this, FlashAttention is as fast


class FusedAttention(Qwen3NextAttention):
    """A loaded layer is turned into this class, and then given `most_tokens`."""

    most_tokens: int  # of one request in a decode step: one, and its drafts

    @override
    def forward(self, positions: Tensor, hidden_states: Any) -> Tensor:
        name = self.attn.layer_name
        step = metadata_of(name)
        is_decode = step is not None and step.max_query_len <= self.most_tokens
        if not is_decode or len(step.seq_lens) > MOST_REQUESTS:
            return super().forward(positions, hidden_states)
        layer = GatedAttention(
            *(self.q_norm.weight, self.k_norm.weight, self.q_norm.variance_epsilon),
            *(self.rotary_emb.cos_sin_cache, self._sections(), self.attn.kv_cache),
        )
        requests = Requests(
            Batch(step.query_start_loc, step.seq_lens, step.block_table),
            *(get_forward_context().slot_mapping[name], positions.long().expand(3, -1)),
        )
        tokens = 1 if step.max_query_len == 1 else self.most_tokens
        qkv, _ = self.qkv_proj(hidden_states)
        return self.o_proj(decode.decode(aligned(qkv), layer, requests, tokens))[0]

    def _sections(self) -> tuple[int, int]:
        _, heights, widths = getattr(self.rotary_emb, "mrope_section", None) or (0, 0, 0)
        return heights, widths

    def _sizes(self, tokens: int) -> decode.Sizes:
        heads = Heads(self.num_heads, self.num_kv_heads, self.head_dim, tokens)
        return decode.Sizes(heads, self.rotary_emb.rotary_dim, *self._sections())

    def why_not(self, vllm_config: VllmConfig) -> str | None:
        sizes = self._sizes(self.most_tokens)
        has_sizes = self.head_dim == HEAD_SIZE and sizes.rotated in (16, 32, 64, 128, 256)
        if not (has_sizes and self.supports_fused_qk_norm_rope_gate):
            return "its kernels need the published heads and RoPE"
        return why_no_decode_attention(self.attn, sizes.heads, vllm_config)

    def compile_kernels(self) -> None:
        for tokens in {1, self.most_tokens}:
            decode.compile_kernels(self._sizes(tokens), self.q_norm.weight)

    def trial(self, draw: Draw) -> Trial:
        trial = attention_trial(self.attn, self.most_tokens, draw)
        (slots,) = trial.inputs
        positions = torch.stack([slots, slots // 2, slots // 3]) if any(self._sections()) else slots
        return trial._replace(inputs=(positions, draw(self.most_tokens, self.hidden_size)))
