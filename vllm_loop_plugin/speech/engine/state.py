"""The Talker's model state for vLLM's V2 runner: builds input embeddings and samples frames.

All bookkeeping derives from the scheduler's output, so the CPU never waits for sampled codes.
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
    """A request's own M-RoPE positions, behind the method that vLLM calls on a model for them."""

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
        self._dummy_logits = self._rows.new_zeros(self.max_num_reqs, model.config.vocab_size)
        # These placeholders stay on the CPU, so that vLLM has nothing to copy back.
        self._no_logprobs = torch.zeros(self.max_num_reqs, len(self._slots.codebooks)).float()
        self._no_ranks = self._zeros.cpu()
        # These are keyed by request id.
        self._slot_of: dict[str, int] = {}
        self._to_prefill: dict[str, torch.Tensor] = {}
        self._preempted_codes: dict[str, torch.Tensor] = {}
        self._trace_of: dict[str, str] = {}
        self._has_own_positions: set[str] = set()

    def _choose_graphs(self, paths: TunedPaths) -> None:
        """Logs the last tuned paths. The front end makes the same choice when it loads Code2Wav."""
        has_graphs = self.vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        paths.choose("one CUDA graph per frame", None if has_graphs else "CUDA graphs are off")
        paths.choose("fused Code2Wav", why_no_fused_code2wav(self.vllm_config))
        paths.log()

    def before_step(self, preempted: Iterable[str], finished: Iterable[str]) -> None:
        """Saves a preempted request's codes, since vLLM keeps only the first code of each frame."""
        if not self._has_sampler:  # vLLM's sampler would produce only 1 code of 16, which is noise
            raise BrokenContractError("vLLM did not ask the Talker for its sampler")
        for request in preempted:
            if request in self._slot_of:
                codes = self._slots.draws.codes[self._slot_of[request]]
                self._preempted_codes[request] = codes.clone()
        for request in finished:
            self._preempted_codes.pop(request, None)

    @override
    def add_request(self, req_index: int, new_req_data: Any) -> None:
        request, tokens = new_req_data.req_id, new_req_data.prefill_token_ids
        prompt_rows = self._prompt_rows[req_index] = new_req_data.prompt_len
        utterance = Utterance.of(new_req_data.sampling_params, prompt_rows)
        self._slot_of[request] = req_index
        self._to_prefill[request] = self._slots.fill(
            req_index, utterance, tokens[prompt_rows:], self._preempted_codes.pop(request, None)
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
            if waiting is not None:  # None in a dummy run
                start, end = batch.query_start_loc_np[index : index + 2]
                done = batch.num_computed_prefill_tokens_np[index]
                rows[start:end] = waiting[done : done + end - start]
                if done + end - start == len(waiting):
                    del self._to_prefill[batch.req_ids[index]]
        if self._has_own_positions:
            inputs = super().prepare_inputs(batch, req_states)
        else:  # a plain copy costs less CPU time than launching vLLM's M-RoPE kernel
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
        # A graph for mixed prefill and decode is captured with the longest query that fits it.
        # FlashAttention 3's schedule must assume the same length, or some outputs are not written.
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
        """Defers the codec head to the frame's CUDA graph. vLLM 0.32 never calls this method."""
        self.model.sampled_hidden = hidden_states
        return self._dummy_logits[: len(hidden_states)]

    def sample(self, batch: InputBatch) -> SamplerOutput:
        requests, slots = batch.num_reqs, batch.idx_mapping_np
        lengths = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        is_sampled = lengths >= batch.prefill_len_np  # false in the middle of a chunked prefill
        frames = (lengths - self._prompt_rows[slots]).clip(0, MAX_FRAMES)
        slot_frames = np.zeros((2, self._step.padded(requests)), np.int32)
        slot_frames[0] = self._slots.padding_slot
        slot_frames[:, np.flatnonzero(is_sampled)] = slots[is_sampled], frames[is_sampled]
        first_codes, codes, logits = self._step(self.model.sampled_hidden, slot_frames)
        if self._trace_of:
            self._record(batch, slot_frames, logits)
        num_sampled = self._ones[:requests]
        if not is_sampled.all():
            num_sampled = async_tensor_h2d(is_sampled.astype(np.int32), self.device)
        unused = self._no_logprobs[:requests], self._no_ranks[:requests]
        return SamplerOutput(
            sampled_token_ids=first_codes,
            logprobs_tensors=LogprobsTensors(codes, *unused),
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=self._zeros[:requests],
        )

    def _record(
        self, batch: InputBatch, slot_frames: np.ndarray, logits: list[torch.Tensor]
    ) -> None:
        layers = self.model.talker.model.aux_hidden_state_layers
        for index, request in enumerate(batch.req_ids):
            if (trace := self._trace_of.get(request)) is None:
                continue
            rows = slice(*batch.query_start_loc_np[index : index + 2])
            position = int(batch.num_computed_tokens_np[index])
            for layer, states in zip(layers, self.model.captured, strict=True):
                self.traces.record(trace, f"layers.{layer}", position, states[rows])
            slot, frame = slot_frames[:, index].tolist()
            if slot != self._slots.padding_slot:
                first, *rest = (each[index] for each in logits)
                self.traces.record(trace, "first_logits", frame, first[None])
                self.traces.record(trace, "other_logits", frame, torch.stack(rest)[None])


class _FrameSampler:
    """Replaces vLLM's sampler, and forwards the attributes that the runner still reads to it."""

    def __init__(self, upstream: Any, state: TalkerState) -> None:
        self._upstream, self._state = upstream, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._upstream, name)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        """Does nothing: `TalkerState.add_request` stores the sampling settings."""

    def apply_staged_writes(self) -> None:
        """Does nothing, since `add_request` stages no writes."""

    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        return self._state.sample(input_batch)
