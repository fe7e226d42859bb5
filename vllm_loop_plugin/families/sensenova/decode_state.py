"""Steady decode: reuses DeltaNet's attention metadata between decode steps.

With 4-bit weights, rebuilding it takes the CPU longer than the GPU takes for the step.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.families.sensenova.steady_decode import NO_WHOLE_GRAPHS, STEADY_DECODE

Groups = list[list[Any]]  # the attention groups of each cache group
_REFRESHED = ("non_spec_state_indices_tensor", "spec_state_indices_tensor", "num_accepted_tokens")


def _is_recurrent(group: Any) -> bool:
    return isinstance(group.kv_cache_spec, MambaSpec)


def _decode_layout(batch: InputBatch) -> tuple[int, bytes] | None:
    """All that DeltaNet's metadata depends on, apart from state slots and accepted tokens."""
    if batch.has_prefill or batch.max_query_len is not None:  # or the GPU decides the lengths
        return None
    return batch.num_tokens_after_padding, batch.query_start_loc_np.tobytes()


def _values(metadata: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Copies every field to the CPU, once for each KV cache group."""
    distinct = {id(fields): (name, fields) for name, fields in metadata.items()}.values()
    return {
        name: {k: v.tolist() if isinstance(v, Tensor) else v for k, v in vars(fields).items()}
        for name, fields in distinct
    }


@contextlib.contextmanager
def _spoiled(metadata: Iterable[Any], requests: int) -> Iterator[None]:
    """Corrupts what a refresh must write. These values seldom change, which hides a lost write."""
    tensors = (getattr(fields, name) for fields in metadata for name in _REFRESHED)
    saved = [(tensor, tensor.clone()) for tensor in tensors if tensor is not None]
    for tensor, _ in saved:
        tensor[:requests] = -1
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.copy_(values)


class SteadyDecodeState(MambaHybridModelState):
    """While the batch keeps its layout, updates DeltaNet's metadata in place (a refresh).

    The first refreshes are only compared with what vLLM builds for the same step. No step relies
    on one until they have all agreed.
    """

    _refreshes_to_prove = 3
    _is_off = False
    _layout: tuple[int, bytes] | None = None
    _metadata: dict[str, Any]

    @override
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
        build = functools.partial(
            super().prepare_attn, *step, attn_groups, kv_cache_config, for_capture, **more
        )
        others = [[group for group in groups if not _is_recurrent(group)] for groups in attn_groups]
        if list(map(len, others)) == list(map(len, attn_groups)):  # a draft's layers
            return build()

        is_replayed = cudagraph_mode == CUDAGraphMode.FULL and not for_capture
        layout = _decode_layout(input_batch) if is_replayed and not self._is_off else None
        if layout is None or layout != self._layout:
            # vLLM may give up full CUDA graphs after the model is built, if a back end has none.
            if not self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs():
                self._turn_off(NO_WHOLE_GRAPHS)
            built = build()
            self._layout, self._metadata = layout, built if layout else {}
            return built

        refresh = functools.partial(
            self._refresh, input_batch, block_tables, slot_mappings, attn_groups
        )
        if self._refreshes_to_prove:
            return self._prove(refresh, build, input_batch.num_reqs)
        refresh()
        # After the step, vLLM advances ReplaySSM's ring buffers by the queries' lengths.
        if getattr(self, "_use_replayssm_trackers", False):
            self._replayssm_query_start_loc = input_batch.query_start_loc
        return self._metadata | DefaultModelState.prepare_attn(self, *step, others, kv_cache_config)

    def _prove(
        self, refresh: Callable[[], None], build: Callable[[], dict[str, Any]], requests: int
    ) -> dict[str, Any]:
        """Returns vLLM's own metadata, and turns steady decode off if a refresh disagrees."""
        kept = {n: m for n, m in self._metadata.items() if isinstance(m, GDNAttentionMetadata)}
        try:
            with _spoiled(kept.values(), requests):
                refresh()
                refreshed = _values(kept)
        except (AssertionError, AttributeError, TypeError) as error:
            built, fault = build(), f"vLLM has changed how its metadata is refreshed ({error!r})"
        else:
            built = build()
            is_same = bool(kept) and refreshed == _values({name: built[name] for name in kept})
            fault = "" if is_same else "a refresh does not give the metadata that vLLM builds"
        self._refreshes_to_prove -= 1
        self._metadata = built
        if fault:
            self._turn_off(fault)
        return built

    def _turn_off(self, reason: str) -> None:
        self._is_off = True
        tuned_paths(self.vllm_config).choose(STEADY_DECODE, reason)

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
