"""vLLM's gated attention layer, with its decode steps of few requests on the plugin's kernels."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadata

from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.families.sensenova.fused_step import MOST_REQUESTS, Trial, metadata_of
from vllm_loop_plugin.families.sensenova.kernels.attention import decode
from vllm_loop_plugin.families.sensenova.kernels.attention.reference import (
    HEAD_SIZE,
    GatedAttention,
    Requests,
)
from vllm_loop_plugin.kernels.runtime.ops import aligned

_TRIAL_PAGE_SIZE = 16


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
            *(step.query_start_loc, step.seq_lens, step.block_table),
            *(get_forward_context().slot_mapping[name], positions.long().expand(3, -1)),
        )
        tokens = 1 if step.max_query_len == 1 else self.most_tokens
        qkv, _ = self.qkv_proj(hidden_states)
        return self.o_proj(decode.decode(aligned(qkv), layer, requests, tokens))[0]

    def _sections(self) -> tuple[int, int]:
        _, heights, widths = getattr(self.rotary_emb, "mrope_section", None) or (0, 0, 0)
        return heights, widths

    def _sizes(self, tokens: int) -> decode.Sizes:
        rotated = self.rotary_emb.rotary_dim
        return decode.Sizes(self.num_heads, self.num_kv_heads, tokens, rotated, *self._sections())

    def why_not(self, vllm_config: VllmConfig) -> str | None:
        sizes, dtype = self._sizes(self.most_tokens), vllm_config.model_config.dtype
        has_sizes = self.head_dim == HEAD_SIZE and sizes.rotated in (16, 32, 64, 128, 256)
        has_usual_rope = self.supports_fused_qk_norm_rope_gate
        return first_reason(
            (type(self.attn.impl) is not FlashAttentionImpl, "the back end is not FlashAttention"),
            (self.attn.kv_cache_torch_dtype != dtype, "the KV cache is not in the model's dtype"),
            (not (has_sizes and has_usual_rope), "its kernels need the published heads and RoPE"),
            (
                sizes.tokens > decode.MOST_TOKENS or sizes.queries > decode.MOST_QUERIES,
                "there are too many draft tokens for its kernels",
            ),
            (
                vllm_config.parallel_config.decode_context_parallel_size > 1,
                "the KV cache is split by --decode-context-parallel-size",
            ),
        )

    def compile_kernels(self) -> None:
        for tokens in {1, self.most_tokens}:
            decode.compile_kernels(self._sizes(tokens), self.q_norm.weight)

    def trial(self, draw: Any) -> Trial:
        """One request, whose step starts at the last place of a page."""
        tokens, page = self.most_tokens, _TRIAL_PAGE_SIZE
        length = page - 1 + tokens
        slots = torch.arange(page - 1, length, device=self.q_norm.weight.device)
        ints = slots.int().new_tensor
        metadata = FlashAttentionMetadata(
            num_actual_tokens=tokens,
            max_query_len=tokens,
            query_start_loc=ints([0, tokens]),
            max_seq_len=length,
            seq_lens=ints([length]),
            block_table=ints([[0, 1]]),
            slot_mapping=slots,
        )
        cache = draw(2, page, self.num_kv_heads, 2 * HEAD_SIZE).transpose(1, 2)
        positions = torch.stack([slots, slots // 2, slots // 3]) if any(self._sections()) else slots
        inputs = (positions, draw(tokens, self.hidden_size))
        return Trial(self.attn, self.attn.layer_name, metadata, cache, inputs, slots)
