"""The Talker in vLLM's V2 runner: makes each step's input rows, and samples whole frames.

All bookkeeping follows from the schedule, so the host never waits for a frame.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import graph_capture
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_loop_plugin.base.contracts import BrokenContractError, require_overrides
from vllm_loop_plugin.base.tuned_paths import TunedPaths, tuned_paths
from vllm_loop_plugin.speech.config import MAX_FRAMES
from vllm_loop_plugin.speech.engine.frames import FrameStep
from vllm_loop_plugin.speech.engine.slots import Slots
from vllm_loop_plugin.speech.engine.traces import Traces
from vllm_loop_plugin.speech.talker.fusing import why_no_fused_code2wav
from vllm_loop_plugin.speech.utterance import Utterance


@dataclass(frozen=True)
class _Positions:
    """A prompt's own positions, in the shape in which vLLM asks a model for them."""

    prompt: list[list[int]]

    def get_mrope_input_positions(self, tokens: list[int], _: Any) -> tuple[torch.Tensor, int]:
        prompt = torch.tensor(self.prompt)
        shift = int(prompt.max()) + 1 - prompt.shape[1]
        later = torch.arange(prompt.shape[1], len(tokens)) + shift
        return torch.cat([prompt, later.expand(3, -1)], 1), shift


class TalkerState(DefaultModelState):
    supports_prompt_embeds = False

    @torch.no_grad()
    def __init__(
        self, vllm_config: VllmConfig, model: Any, encoder_cache: Any, device: torch.device
    ) -> None:
        require_overrides(TalkerState)
        super().__init__(vllm_config, model, encoder_cache, device)
        self.traces = Traces()
        self._slots = Slots(model, self.max_num_reqs, device)
        model.talker.model.fuse_if_possible()
        self._step = FrameStep(model, self._slots, vllm_config)
        self._choose_graphs(tuned_paths(vllm_config))
        self._has_sampler = False
        self._rows = self._slots.next_rows.new_zeros(self.max_num_tokens, self.inputs_embeds_size)
        self._prompt_rows = np.zeros(self.max_num_reqs, np.int32)
        self._zeros = torch.zeros(self.max_num_reqs, dtype=torch.int32, device=device)
        self._ones = torch.ones_like(self._zeros)
        self._unread_logits = self._rows.new_zeros(self.max_num_reqs, model.config.vocab_size)
        # On the host, so that they need no copy.
        self._no_logprobs = torch.zeros(self.max_num_reqs, len(self._slots.codebooks)).float()
        self._no_ranks = self._zeros.cpu()
        # By request id
        self._slot_of: dict[str, int] = {}
        self._to_prefill: dict[str, torch.Tensor] = {}
        self._parked: dict[str, torch.Tensor] = {}
        self._trace_of: dict[str, str] = {}
        self._has_own_positions: set[str] = set()

    def _choose_graphs(self, paths: TunedPaths) -> None:
        """The last choice of a start. Code2Wav makes the same one in the front end's process."""
        has_graphs = self.vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        paths.choose("one CUDA graph per frame", None if has_graphs else "CUDA graphs are off")
        paths.choose("fused Code2Wav", why_no_fused_code2wav(self.vllm_config))
        paths.log()

    def before_step(self, preempted: Iterable[str], finished: Iterable[str]) -> None:
        """Keeps a preempted request's codes: it comes back with only the first of each frame."""
        if not self._has_sampler:  # vLLM's own would give one code in 16, which sounds as noise
            raise BrokenContractError("vLLM did not ask the Talker for its sampler")
        for request in preempted:
            if request in self._slot_of:
                self._parked[request] = self._slots.draws.codes[self._slot_of[request]].clone()
        for request in finished:
            self._parked.pop(request, None)

    @override
    def add_request(self, req_index: int, new_req_data: Any) -> None:
        request, tokens = new_req_data.req_id, new_req_data.prefill_token_ids
        prompt_rows = self._prompt_rows[req_index] = new_req_data.prompt_len
        utterance = Utterance.of(new_req_data.sampling_params, prompt_rows)
        self._slot_of[request] = req_index
        self._to_prefill[request] = self._slots.fill(
            req_index, utterance, tokens[prompt_rows:], self._parked.pop(request, None)
        )
        if utterance.trace is not None:
            self._trace_of[request] = utterance.trace
        if utterance.positions:
            self._has_own_positions.add(request)
        positions = _Positions(utterance.positions) if utterance.positions else self.model
        self.rope_state.init_prefill_positions(req_index, positions, tokens, mm_features=[])

    @override
    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        for table in (self._slot_of, self._to_prefill, self._trace_of):
            table.pop(req_id, None)
        self._has_own_positions.discard(req_id)

    @override
    def prepare_inputs(self, input_batch: InputBatch, req_states: Any) -> dict[str, Any]:
        batch, rows = input_batch, self._rows
        slots = batch.idx_mapping[: batch.num_reqs]
        if batch.num_tokens == batch.num_reqs:
            torch.index_select(self._slots.next_rows, 0, slots, out=rows[: batch.num_reqs])
        else:
            rows[batch.query_start_loc[: batch.num_reqs]] = self._slots.next_rows[slots]
        for index in np.flatnonzero(batch.is_prefilling_np):
            waiting = self._to_prefill.get(batch.req_ids[index])
            if waiting is not None:  # else a dummy run
                start, end = batch.query_start_loc_np[index : index + 2]
                done = batch.num_computed_prefill_tokens_np[index]
                rows[start:end] = waiting[done : done + end - start]
                if done + end - start == len(waiting):
                    del self._to_prefill[batch.req_ids[index]]
        if self._has_own_positions:
            inputs = super().prepare_inputs(batch, req_states)
        else:  # a copy takes the host less time than vLLM's kernel
            positions = self.rope_state.get_positions(batch.num_tokens_after_padding)
            inputs = {"positions": positions.copy_(batch.positions)}
        return inputs | self._embedded(batch.num_tokens_after_padding)

    @override
    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return super().prepare_dummy_inputs(num_reqs, num_tokens) | self._embedded(num_tokens)

    def _embedded(self, num_tokens: int) -> dict[str, Any]:
        return {"input_ids": None, "inputs_embeds": self._rows[:num_tokens]}

    @override
    def prepare_attn(
        self, input_batch: InputBatch, cudagraph_mode: CUDAGraphMode, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        # A graph for mixed batches is captured for the longest query that it can hold. Unless
        # FlashAttention 3's schedule is made for the same, some outputs are never written.
        is_mixed = self.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
        if is_mixed and cudagraph_mode == CUDAGraphMode.FULL:
            input_batch = replace(input_batch, max_query_len=input_batch.num_tokens_after_padding)
        return super().prepare_attn(input_batch, cudagraph_mode, *args, **kwargs)

    @override
    def capture_inner_cudagraphs(self, *_: Any) -> None:
        with graph_capture(self.device) as context:  # lets all-reduces be captured
            self._step.capture(context.stream)

    @override
    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        self._has_sampler = True
        return _FrameSampler(sampler, self), None

    def compute_sample_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Leaves the head to the frame's graph, which saves the host a launch. 0.32 never asks."""
        self.model.sampled_hidden = hidden_states
        return self._unread_logits[: len(hidden_states)]

    def sample(self, batch: InputBatch) -> SamplerOutput:
        requests, slots = batch.num_reqs, batch.idx_mapping_np
        lengths = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        is_due = lengths >= batch.prefill_len_np  # not in the middle of a prefill
        plan = np.zeros((2, self._step.padded(requests)), np.int32)  # slots and frames
        plan[0] = self._slots.spare
        plan[0, :requests][is_due] = slots[is_due]
        plan[1, :requests][is_due] = (lengths - self._prompt_rows[slots])[is_due].clip(
            0, MAX_FRAMES
        )
        first_codes, codes, logits = self._step(self.model.sampled_hidden, plan)
        if self._trace_of:
            self._record(batch, plan, logits)
        num_sampled = self._ones[:requests]
        if not is_due.all():
            num_sampled = async_tensor_h2d(is_due.astype(np.int32), self.device)
        unused = self._no_logprobs[:requests], self._no_ranks[:requests]
        return SamplerOutput(
            sampled_token_ids=first_codes,
            logprobs_tensors=LogprobsTensors(codes, *unused),
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=self._zeros[:requests],
        )

    def _record(self, batch: InputBatch, plan: np.ndarray, logits: list[torch.Tensor]) -> None:
        layers = self.model.talker.model.aux_hidden_state_layers
        for index, request in enumerate(batch.req_ids):
            if (trace := self._trace_of.get(request)) is None:
                continue
            rows = slice(*batch.query_start_loc_np[index : index + 2])
            position = int(batch.num_computed_tokens_np[index])
            for layer, states in zip(layers, self.model.captured, strict=True):
                self.traces.record(trace, f"layers.{layer}", position, states[rows])
            slot, frame = plan[:, index].tolist()
            if slot != self._slots.spare:
                first, *rest = (each[index] for each in logits)
                self.traces.record(trace, "first_logits", frame, first[None])
                self.traces.record(trace, "other_logits", frame, torch.stack(rest)[None])


class _FrameSampler:
    """Stands in for vLLM's sampler, whose other state the runner still reads."""

    def __init__(self, stock: Any, state: TalkerState) -> None:
        self._stock, self._state = stock, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        """The state has the settings."""

    def apply_staged_writes(self) -> None:
        """Nothing is staged."""

    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        return self._state.sample(input_batch)
