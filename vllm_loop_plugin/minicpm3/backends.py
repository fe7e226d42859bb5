"""vLLM's MLA back ends at MiniCPM3's sizes. Upstream, they take only DeepSeek's sizes."""

import functools
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import MultipleOf

from vllm_loop_plugin.base.compat import Mixin
from vllm_loop_plugin.base.contracts import find_lost_override
from vllm_loop_plugin.minicpm3.choice import Latent

CONTEXT_ROWS = 16384  # the most cached tokens that a prefill expands at once


def gather_context(cache: Tensor, block_table: Tensor, chunk: Any) -> Tensor:
    """The cached rows of one of vLLM's context chunks: [blocks, block, width] -> [rows, width]."""
    request = chunk.token_to_seq[: chunk.num_context_tokens]
    position = torch.arange(len(request), device=cache.device)
    position += chunk.starts[request] - chunk.cu_seq_lens[request]
    blocks = block_table[chunk.request_slice][request, position // cache.shape[1]]
    return cache[blocks, position % cache.shape[1]]


class _AnyWidthImpl(Mixin):
    @override
    def do_kv_cache_update(self, *_: Any, **__: Any) -> None:
        """`LatentAttention` writes the cache itself."""

    @override
    def _compute_prefill_context(
        self, q: Tensor, cache: Tensor, metadata: Any, k_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Attends to the cached context. vLLM's gather kernel cannot take rows of 288 values."""
        prefill, total = metadata.prefill, None
        for chunk in prefill.chunked_context.chunks:
            rows = gather_context(cache, prefill.block_table, chunk)
            if rows.element_size() == 1:
                rows = (rows.float() * k_scale).to(q.dtype)
            latent, k_rope = rows.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
            heads = self.kv_b_proj(latent.contiguous())[0].unflatten(1, (self.num_heads, -1))
            k_nope, v = heads.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
            k = self._concat_k_nope_k_pe(k_nope, k_rope[:, None])
            part = prefill.prefill_backend.run_prefill_context_chunk(
                chunk, q[chunk.token_slice], k, v
            )
            total = total or mla.init_mla_context_partial(prefill.chunked_context, *part, len(q))
            mla.accumulate_mla_context_chunk(chunk, *part, *total)
        assert total is not None
        return total


class _TorchImpl(_AnyWidthImpl):
    @override
    def forward_mqa(
        self, queries: Tensor, cache: Tensor, metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        """One token of each request, absorbed: all heads share a row as key and as value."""
        decode, outputs = metadata.decode, []
        lengths = decode.seq_lens.tolist()
        for query, blocks, length in zip(queries, decode.block_table, lengths, strict=True):
            rows = cache[blocks[: -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()
            weights = (self.scale * query.float() @ rows.T).softmax(-1)
            outputs.append(weights @ rows[:, : self.kv_lora_rank])
        return torch.stack(outputs).to(queries.dtype), None


class _AnyWidthBuilder(Mixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        upstream: Any = self.metadata_cls
        # vLLM's metadata uses `head_dim` only to refuse sizes other than DeepSeek's.
        self.metadata_cls: Any = lambda head_dim, **fields: upstream(**fields)

    @staticmethod
    @override
    def determine_prefill_query_data_type(
        vllm_config: Any, model_dtype: torch.dtype
    ) -> torch.dtype:
        return model_dtype  # vLLM would ask its selector, which has no prefill for these sizes

    @staticmethod
    @override
    def determine_chunked_prefill_workspace_size(vllm_config: Any) -> int:
        return mla.align_mla_chunked_context_workspace_size(vllm_config, CONTEXT_ROWS)


class _AbsorbingBuilder(_AnyWidthBuilder):
    # Past this many new tokens, expanding the context takes less arithmetic than absorbing.
    reorder_batch_threshold = 96


class _WiderValues(Mixin):
    """FlashAttention has no keys of 96 with values of 64."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.requires_v_padding = False

    @override
    def _flash_attn_varlen_diff_headdims(
        self, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Any:
        # In `kv_b_proj`'s output a head's values follow its keys, which pad them with no copy.
        extra = k.shape[-1] - v.shape[-1]
        wide = v.as_strided(k.shape, v.stride(), v.storage_offset() - extra)
        result = super()._flash_attn_varlen_diff_headdims(q=q, k=k, v=wide, **options)
        if isinstance(result, tuple):  # a part with its log-sum-exp; parts must have one layout
            return result[0][..., extra:].contiguous(), result[1]
        return result[..., extra:]


def _mixed(mixin: type, upstream: type) -> type:
    return type(f"MiniCPM3{upstream.__name__}", (mixin, upstream), {"__module__": __name__})


@functools.cache
def backend_classes(latent: Latent) -> dict[str, Any]:
    """`MLAAttention`'s arguments. Each of vLLM's modules imports only on its own platform."""
    upstream: Any
    if latent is Latent.CPU_MLA:
        from vllm.v1.attention.backends.mla import cpu_mla
        from vllm.v1.attention.backends.mla.prefill import cpu_sdpa

        upstream, prefill = cpu_mla.CPUMLABackend, cpu_sdpa.CPUSDPAMLAPrefillBackend
    else:
        from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        upstream = AttentionBackendEnum[latent.name].get_class()
        prefill = _mixed(_WiderValues, FlashAttnPrefillBackend)
    impl = _mixed(
        _TorchImpl if latent is Latent.CPU_MLA else _AnyWidthImpl, upstream.get_impl_cls()
    )
    own_builder = _AbsorbingBuilder if latent is Latent.FLASH_ATTN_MLA else _AnyWidthBuilder
    builder = _mixed(own_builder, upstream.get_builder_cls())

    class MiniCPM3Backend(upstream):
        @staticmethod
        @override
        def get_impl_cls() -> type:
            return impl

        @staticmethod
        @override
        def get_builder_cls() -> type:
            return builder

        @staticmethod
        @override
        def get_supported_head_sizes(*_: Any) -> list[int]:
            return []  # any

        @staticmethod
        @override
        def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[MultipleOf]:
            return [MultipleOf(16)]

        @classmethod
        @override
        def supports_block_size(cls, block_size: int | None) -> bool:
            return (block_size or 0) % 16 == 0

    return {"attn_backend": MiniCPM3Backend, "prefill_backend_cls": prefill}


@functools.cache
def find_backend_fault(latent: Latent) -> str | None:
    """Why the classes above cannot be trusted on this vLLM, if they cannot."""
    try:
        backend, prefill = backend_classes(latent).values()
        classes = (backend, backend.get_impl_cls(), backend.get_builder_cls(), prefill)
        if fault := find_lost_override(*classes):
            return fault
        return None if _gathers_each_row_once() else "vLLM now splits a cached context differently"
    except (AttributeError, ImportError, IndexError, KeyError, TypeError) as error:
        return f"vLLM has changed its MLA back end ({error!r})"


def _gathers_each_row_once() -> bool:
    """Lets vLLM split three contexts into chunks, and gathers those from numbered rows."""
    lengths, block, rows_at_once = [40, 0, 70], 16, 64
    with torch.device("cpu"):
        blocks = torch.arange(15).flip(0).view(3, 5)
        cache = torch.arange(blocks.numel() * block).view(-1, block, 1)
        context = mla.build_mla_chunked_context_metadata(
            context_lens_cpu=torch.tensor(lengths, dtype=torch.int32),
            prefill_query_start_loc_cpu=torch.arange(len(lengths) + 1, dtype=torch.int32),
            chunked_prefill_workspace=torch.empty(rows_at_once, 1),
            chunked_prefill_workspace_size=rows_at_once,
            block_size=block,
            align_chunk_to_block=True,
            device=cache.device,
            dcp_world_size=1,
            dcp_local_block_size=1,
            dcp_virtual_block_size=1,
        )
    got = torch.cat([gather_context(cache, blocks, chunk) for chunk in context.chunks])
    expected = [cache[own].flatten(0, 1)[:n] for own, n in zip(blocks, lengths, strict=True)]
    return torch.equal(got, torch.cat(expected))
