"""Less work on the host between decode steps, which in 4 bits outlasts the GPU's."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

Groups = list[list[Any]]  # the attention groups of each cache group


def _is_recurrent(group: Any) -> bool:
    return isinstance(group.kv_cache_spec, MambaSpec)


def _decode_layout(batch: InputBatch) -> tuple[int, bytes] | None:
    """All that DeltaNet's metadata depends on, but for state slots and accepted tokens."""
    if batch.has_prefill or batch.max_query_len is not None:  # or the GPU decides the lengths
        return None
    return batch.num_tokens_after_padding, batch.query_start_loc_np.tobytes()


class SteadyDecodeState(MambaHybridModelState):
    """While a CUDA graph's batch keeps its layout, DeltaNet's metadata is refreshed, not built."""

    _layout: tuple[int, bytes] | None = None
    _metadata: dict[str, Any]

    def prepare_attn(
        self,
        input_batch: InputBatch,
        cudagraph_mode: CUDAGraphMode,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,
        attn_groups: Groups,
        kv_cache_config: Any,
        for_capture: bool = False,
        **more: Any,
    ) -> dict[str, Any]:
        step = (input_batch, cudagraph_mode, block_tables, slot_mappings)
        others = [[group for group in groups if not _is_recurrent(group)] for groups in attn_groups]
        if list(map(len, others)) == list(map(len, attn_groups)):  # a draft's layers
            return super().prepare_attn(*step, attn_groups, kv_cache_config, for_capture, **more)

        is_replayed = cudagraph_mode == CUDAGraphMode.FULL and not for_capture
        layout = _decode_layout(input_batch) if is_replayed else None
        if layout is None or layout != self._layout:
            built = super().prepare_attn(*step, attn_groups, kv_cache_config, for_capture, **more)
            self._layout, self._metadata = layout, built if layout else {}
            return built

        self._refresh(input_batch, block_tables, slot_mappings, attn_groups)
        return self._metadata | DefaultModelState.prepare_attn(self, *step, others, kv_cache_config)

    def _refresh(
        self,
        batch: InputBatch,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,
        attn_groups: Groups,
    ) -> None:
        """Writes into the buffers that the graph reads, and that the kept metadata points to."""
        if self.prefix_caching:  # the builders then read their slots from here
            self._mamba_ctx.compute_aligned_state_indices(
                batch.seq_lens, batch.num_reqs_after_padding
            )
        accepted = None  # all groups share this buffer
        for index, groups in enumerate(attn_groups):
            for group in filter(_is_recurrent, groups):
                kept = self._metadata[group.layer_names[0]]
                builder = group.get_metadata_builder(0)
                builder.update_block_table(kept, block_tables[index], slot_mappings[index])
                accepted = kept.num_accepted_tokens
        if accepted is not None:
            counts = self.num_accepted_tokens_gpu
            torch.index_select(counts, 0, batch.idx_mapping, out=accepted[: batch.num_reqs])
