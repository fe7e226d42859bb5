"""Which steps a fused layer may take, and the made-up step on which it is compared with vLLM's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.forward_context import ForwardContext, get_forward_context, set_forward_context

from vllm_loop_plugin.base.contracts import agrees
from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.kernels.attention.splits import Heads
from vllm_loop_plugin.kernels.runtime.samples import Draw

IN_PIECES = "decoding runs in piecewise CUDA graphs"
_TOLERANCE = 0.1  # FP8 inputs stay below it; another layout or formula misses by far more
_TRIAL_PAGE_SIZE = 16


def has_whole_decode_graphs(vllm_config: VllmConfig) -> bool:
    compilation = vllm_config.compilation_config
    graphs = compilation.cudagraph_mode
    sizes = getattr(compilation, "decode_cudagraph_capture_request_sizes", None)
    return graphs.has_full_cudagraphs() and not (graphs.separate_routine() and sizes == [])


def decodes_in_pieces(vllm_config: VllmConfig) -> bool:
    has_pieces = vllm_config.compilation_config.cudagraph_mode.has_piecewise_cudagraphs()
    return has_pieces and not has_whole_decode_graphs(vllm_config)


def is_compiled_whole(vllm_config: VllmConfig) -> bool:
    return vllm_config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE


def may_choose_kernels(context: ForwardContext) -> bool:
    """A piecewise CUDA graph is replayed for any batch with as many tokens, prefills included."""
    is_piecewise = context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
    return isinstance(context.attn_metadata, dict) and not is_piecewise


def metadata_of(cache_name: str) -> Any:
    """The step's attention metadata, or None if a layer must not choose its kernels by it."""
    context = get_forward_context()
    return context.attn_metadata.get(cache_name) if may_choose_kernels(context) else None


def why_no_decode_attention(attn: Any, heads: Heads, vllm_config: VllmConfig) -> str | None:
    """For all kernels on `kernels/attention/attend.cuh`. `attn` is vLLM's attention layer."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    dtype = vllm_config.model_config.dtype
    return first_reason(
        (type(attn.impl) is not FlashAttentionImpl, "the back end is not FlashAttention"),
        (attn.kv_cache_torch_dtype != dtype, "the KV cache is not in the model's dtype"),
        (not heads.fits, "there are too many draft tokens for its kernels"),
        (
            vllm_config.parallel_config.decode_context_parallel_size > 1,
            "the KV cache is split by --decode-context-parallel-size",
        ),
    )


class Trial(NamedTuple):
    """A made-up decode step, on a cache of its own."""

    holder: Any  # the module whose `kv_cache` the step uses
    cache_name: str
    metadata: Any
    cache: Tensor | tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    slots: Tensor | None = None

    def run(self, forward: Callable[..., Tensor], vllm_config: VllmConfig) -> list[Tensor]:
        """Returns the layer's output, and what the step changed in each cache."""
        own_cache = getattr(self.holder, "kv_cache", ())
        cache, inputs = tree_map(torch.clone, (self.cache, self.inputs))  # RoPE works in place
        metadata, slots = ({self.cache_name: each} for each in (self.metadata, self.slots))
        self.holder.kv_cache = cache
        try:
            with torch.no_grad(), set_forward_context(metadata, vllm_config, slot_mapping=slots):
                output = forward(*inputs)
        finally:
            self.holder.kv_cache = own_cache
        pairs = zip(tree_leaves(cache), tree_leaves(self.cache), strict=True)
        return [output, *(after.float() - before for after, before in pairs)]

    def find_fault(
        self, fused: Callable[..., Tensor], upstream: Callable[..., Tensor], vllm_config: VllmConfig
    ) -> str | None:
        expected = self.run(upstream, vllm_config)
        pairs = zip(self.run(fused, vllm_config), expected, strict=True)
        # Weights that overflow on these inputs prove nothing either way.
        is_right = all(agrees(got, e, _TOLERANCE) for got, e in pairs if e.isfinite().all())
        return None if is_right else "it does not give the result of vLLM's layer"


def attention_trial(attn: Any, tokens: int, draw: Draw) -> Trial:
    """One request, whose step starts at the last place of a page. The input is its positions."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata

    page = _TRIAL_PAGE_SIZE
    cache = draw(2, page, attn.num_kv_heads, 2 * attn.head_size).transpose(1, 2)
    length = page - 1 + tokens
    slots = torch.arange(page - 1, length, device=cache.device)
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
    return Trial(attn, attn.layer_name, metadata, cache, (slots,), slots)
