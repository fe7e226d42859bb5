"""RoPE and attention for a layer of Llama's kind, with decode steps on the plugin's kernels."""

import functools
from typing import Any, NamedTuple

from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.kernels.attention import decode, rotary, splits
from vllm_loop_plugin.kernels.attention.reference import Batch, Rotary
from vllm_loop_plugin.kernels.runtime.samples import seeded_normal
from vllm_loop_plugin.loop.fused import step


class Mixer(NamedTuple):
    """The parts of one visit between its two projections."""

    rope: Any  # vLLM's rotary embedding
    attn: Any  # vLLM's attention layer, which holds the visit's cache
    bias: Tensor | None = None  # see `Rotary`

    def as_in_vllm(self, positions: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.bias is not None:
            q, k = q + self.bias[0], k + self.bias[1]
        return self.attn(*self.rope(positions, q, k), v)

    def fused(self, most_tokens: int, positions: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A decode step's requests have at most `most_tokens`. With 0, vLLM always attends."""
        name = self.attn.layer_name
        turn = Rotary(self.rope.cos_sin_cache, not self.rope.is_neox_style, self.bias)
        batch: Any = step.metadata_of(name) if most_tokens else None
        is_decode = batch is not None and batch.max_query_len <= most_tokens
        if not is_decode or len(batch.seq_lens) > splits.MOST_REQUESTS:
            return self.attn(*rotary.rotate(q, k, positions, turn), v)
        cache, slots = self.attn.kv_cache, get_forward_context().slot_mapping[name]
        q = rotary.rotate_and_store((q, k, v), positions, turn, cache, slots)
        requests = Batch(batch.query_start_loc, batch.seq_lens, batch.block_table)
        return decode.attend(q, cache, requests, 1 if batch.max_query_len == 1 else most_tokens)

    def why_no_fused_rope(self) -> str | None:
        is_usual = (
            getattr(type(self.rope), "forward_native", None) is RotaryEmbedding.forward_native
        )
        is_whole = is_usual and self.rope.rotary_dim == self.attn.head_size
        return None if is_whole else "its kernel needs the usual RoPE, over the whole head"

    def prepare_decode(self, most_tokens: int, vllm_config: VllmConfig) -> str | None:
        """Compiles the decode kernels and compares a step with vLLM's. Returns any fault."""
        attn = self.attn
        heads = splits.Heads(attn.num_heads, attn.num_kv_heads, attn.head_size, most_tokens)
        is_one_graph = vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
        if why_not := step.why_no_decode_attention(attn, heads, vllm_config) or first_reason(
            (step.decodes_in_pieces(vllm_config), step.IN_PIECES),
            (is_one_graph, "under cudagraph_mode FULL, prefills replay the graphs of decode steps"),
            (heads.size not in decode.HEAD_SIZES, f"it needs a head size of {decode.HEAD_SIZES}"),
        ):
            return why_not
        draw = seeded_normal(self.rope.cos_sin_cache.device, vllm_config.model_config.dtype)
        trial = step.attention_trial(attn, most_tokens, draw)
        widths = (heads.heads, heads.kv_heads, heads.kv_heads)
        qkv = (draw(most_tokens, count * heads.size) for count in widths)
        trial = trial._replace(inputs=(*trial.inputs, *qkv))
        for tokens in {1, most_tokens}:
            decode.compile_kernels(heads._replace(tokens=tokens), trial.inputs[-1])
        fused = functools.partial(self.fused, most_tokens)
        return trial.find_fault(fused, self.as_in_vllm, vllm_config)
