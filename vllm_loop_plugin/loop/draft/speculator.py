"""Drafts with the target's own first passes, on the target's own caches.

Up to the end of the draft's passes, a draft step computes just what the target would. So it writes
those visits' keys and values for good, and saves the stream, from which verification goes on.
The layers after the loop read the target's history. Verification overwrites what they write.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import (
    SpeculatorCudaGraphManager,
)
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_loop_plugin.base.contracts import require_overrides
from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.loop.depth.control import Drafted, PassControl
from vllm_loop_plugin.loop.depth.graphs import splitting_graphs
from vllm_loop_plugin.loop.depth.support import why_no_depth
from vllm_loop_plugin.loop.draft.settings import NAME, DraftOptions

DRAFT_GRAPHS = "draft steps in CUDA graphs"
_NO_REQUEST = -1  # in `idx_mapping`: the row writes to no cache


class LoopSpeculator(DraftModelSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        require_overrides(type(self))
        if why_not := why_no_depth(vllm_config):
            raise ValueError(f"This engine cannot use {NAME}: {why_not}. Remove one of the two.")
        super().__init__(vllm_config, device)
        options = self.speculative_config.speculator_options
        self._passes = DraftOptions.of(options, vllm_config.model_config).draft_passes
        self._index = torch.zeros((), dtype=torch.int64, device=device)  # of the token to draft
        self._counting = torch.arange(self.max_num_reqs + 1, dtype=torch.int32, device=device)
        # The stream after the draft's passes, each tensor as [request index, token, values].
        self._streams: list[Tensor] = []
        self._saved_tokens = np.zeros(self.max_num_reqs, dtype=np.int32)  # by request index
        # The `Tuned paths on:` line is logged before `init_cudagraph_manager` runs.
        self._chooses_graphs(vllm_config.compilation_config.cudagraph_mode)

    def _chooses_graphs(self, mode: CUDAGraphMode) -> bool:
        is_whole = mode.decode_mode() == CUDAGraphMode.FULL
        why_not = None if is_whole else "decoding does not run in whole CUDA graphs"
        return tuned_paths(self.vllm_config).choose(DRAFT_GRAPHS, why_not)

    @override
    def load_draft_model(self, target_model: Any, target_attn_layer_names: set[str]) -> nn.Module:
        self._cache_names = target_attn_layer_names
        self._control: PassControl = target_model.pass_control
        self._saves_streams = target_model.can_resume_after(self._passes)
        return target_model

    @override
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self.supports_mm_inputs = False  # images are in the caches, and the draft reads only those

    @override
    def set_attn(self, model_state: Any, *args: Any, **kwargs: Any) -> None:
        if further := model_state.prepare_dummy_inputs(1, 1):
            raise ValueError(f"This model cannot use {NAME}: it takes {min(further)}. Remove it.")
        # The draft builds metadata of its own for all caches, though it owns none.
        self.draft_attn_layer_names = self._cache_names
        super().set_attn(model_state, *args, **kwargs)
        self.draft_attn_layer_names = set()
        model_state.find_drafted = self._find_drafted

    @override
    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._saved_tokens[req_index] = 0

    def _find_drafted(self, batch: InputBatch) -> Drafted | None:
        """None unless the draft has run every token of the step, which rules out a prompt."""
        is_saved = batch.num_scheduled_tokens <= self._saved_tokens[batch.idx_mapping_np]
        self._saved_tokens[batch.idx_mapping_np] = 0
        if batch.has_prefill or not is_saved.all():
            return None
        places = batch.expanded_idx_mapping, batch.expanded_local_pos
        stream = [saved[places] for saved in self._streams]
        if padding := batch.num_tokens_after_padding - batch.num_tokens:
            stream = [functional.pad(rows, (0, 0, 0, padding)) for rows in stream]
        return Drafted(self._passes, stream)

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        has_graphs = self._chooses_graphs(cudagraph_mode)  # the back end may have lowered the mode
        self.graphs = SpeculatorCudaGraphManager(
            self.vllm_config,
            self.device,
            CUDAGraphMode.FULL_DECODE_ONLY if has_graphs else CUDAGraphMode.NONE,
            decode_query_lens={1: self.max_num_reqs},
            decode_request_sizes=self.vllm_config.get_draft_decode_cudagraph_request_sizes()
            or None,
        )

    @override
    def capture(self) -> None:
        def step(
            _: int, tokens: int, metadata: Any, slots: Any, __: Any, mode: Any, **___: Any
        ) -> None:
            self._control.begin(tokens)
            if self.supports_decode_metadata_update:
                self._find_slots(tokens)
                self._update_draft_decode_metadata(metadata, tokens)
            self._sample(self._run_model(tokens, metadata, slots, mode))

        self.idx_mapping.fill_(_NO_REQUEST)
        self._index.zero_()
        buffers = self.model_state, self.input_buffers, self.block_tables, self.attn_groups
        with splitting_graphs(self._control):
            self.graphs.capture(step, *buffers, self.kv_cache_config, "Capturing the draft")

    @override
    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        *,
        dummy_run: bool = False,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
        **_: Any,
    ) -> Tensor:
        count, indices = input_batch.num_reqs, input_batch.idx_mapping
        drafts = (
            self.num_speculative_steps if num_speculative_tokens is None else num_speculative_tokens
        )
        if not drafts:
            return self.draft_tokens[:count]
        shape = BatchExecutionDescriptor(CUDAGraphMode.NONE, count, count)
        shape = shape if is_profile else self.graphs.dispatch(count, count, 1, 0)
        decoding = torch.where(num_sampled > 0, indices, _NO_REQUEST)  # the rest are in prefill
        self._copy_request_inputs(count, decoding, temperature, seeds, dummy_run=dummy_run)
        lengths = input_batch.seq_lens[:count] - num_rejected
        self._start_after(last_sampled[indices].view(-1), lengths, shape.num_tokens)

        depths = np.full(count, self._passes)
        if not dummy_run:
            depths = np.minimum(depths, self.model_state.depths[input_batch.idx_mapping_np])
        # The last step drafts nothing: it only runs the draft's passes on the last draft token.
        for index in range(drafts + self._saves_streams):
            self._index.fill_(index)
            self._control.begin(shape.num_tokens, depths, needs_output=index < drafts)
            self._step(input_batch, shape, index, has_caches=attn_metadata is not None)
            if self._saves_streams:
                self._save_stream(indices, index)
        if self._saves_streams and not dummy_run:
            self._saved_tokens[input_batch.idx_mapping_np] = drafts + 1
        return self.draft_tokens[:count]

    def _start_after(self, tokens: Tensor, lengths: Tensor, padded: int) -> None:
        """Makes the inputs of a decode step, for requests that have cached so many tokens."""
        inputs, count = self.input_buffers, len(tokens)
        inputs.input_ids[:count] = tokens
        inputs.positions[:count] = lengths.clamp(max=self.max_model_len - 1)
        inputs.seq_lens[:count] = inputs.positions[:count] + 1
        inputs.is_padding[:count] = False  # graph capture sets it, and experts skip such rows
        if padded > count:
            inputs.seq_lens[count:padded] = 0
            inputs.is_padding[count:padded] = True
        torch.clamp(self._counting, max=count, out=inputs.query_start_loc)

    def _step(self, batch: InputBatch, shape: Any, index: int, *, has_caches: bool) -> None:
        is_replayed = shape.cg_mode == CUDAGraphMode.FULL
        metadata = slots = None
        if is_replayed and self.supports_decode_metadata_update:  # the graph does the rest
            if index == 0:
                self._map_kernel_block_tables()
        elif has_caches:
            found = self._find_slots(shape.num_tokens)
            slots = build_slot_mappings_by_layer(found, self.kv_cache_config)
            metadata = self._build_uniform_attn_metadata(
                shape, batch.num_reqs, 1, batch.seq_lens_cpu_upper_bound, step=index + 1
            )
        if is_replayed:
            self.graphs.run_fullgraph(shape)
            return
        hidden_states = self._run_model(shape.num_tokens, metadata, slots, CUDAGraphMode.NONE)
        if self._control.step.needs_output:
            self._sample(hidden_states)

    def _find_slots(self, tokens: int) -> Tensor:
        inputs = self.input_buffers
        starts, positions = inputs.query_start_loc[: tokens + 1], inputs.positions[:tokens]
        return self.block_tables.compute_slot_mappings(
            self.idx_mapping[:tokens], starts, positions, tokens
        )

    def _run_model(self, tokens: int, metadata: Any, slots: Any, mode: CUDAGraphMode) -> Tensor:
        """With the same kinds of input as the runner's, for which the model was compiled."""
        inputs, config = self.input_buffers, self.vllm_config.model_config
        ids, embeddings = inputs.input_ids[:tokens], None
        if config.supports_multimodal_inputs or config.enable_prompt_embeds:
            embeddings = self.model.embed_input_ids(ids)
            ids = ids if requires_raw_input_tokens(self.model) else None
        with set_forward_context(
            metadata,
            self.vllm_config,
            num_tokens=tokens,
            cudagraph_runtime_mode=mode,
            slot_mapping=slots,
            is_padding=inputs.is_padding[:tokens],
        ):
            return self.model(
                input_ids=ids,
                positions=inputs.positions[:tokens],
                inputs_embeds=embeddings,
                intermediate_tensors=None,
            )

    def _sample(self, hidden_states: Tensor) -> None:
        """Drafts a token for each request, and makes it the next step's input."""
        inputs, count = self.input_buffers, len(hidden_states)
        positions, lengths = inputs.positions[:count], inputs.seq_lens[:count]
        requests = self.idx_mapping[:count], self.temperature, self.seeds
        tokens = self.sample_draft(
            hidden_states, positions, *requests, self._index, self.draft_logits
        )
        self.draft_tokens[:count].scatter_(1, self._index.expand(count, 1), tokens[:, None])
        inputs.input_ids[:count] = tokens
        # Steps past the longest sequence share its last position, which vLLM never verifies.
        goes_on = (lengths > 0) & (lengths < self.max_model_len_gpu)
        positions += goes_on
        lengths += goes_on

    def _save_stream(self, indices: Tensor, index: int) -> None:
        kept, size = self._control.kept, (self.max_num_reqs, self.num_speculative_steps + 1)
        self._streams = self._streams or [rows.new_zeros(*size, rows.shape[1]) for rows in kept]
        for saved, rows in zip(self._streams, kept, strict=True):
            saved[:, index].index_copy_(0, indices, rows[: len(indices)])
