"""From the backbone's output to a whole frame: every pass and draw, as one CUDA graph."""

import bisect
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_loop_plugin.base.settings import why_no_gpu_kernels
from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.speech.engine.slots import Slots
from vllm_loop_plugin.speech.kernels.sampling import fused, reference
from vllm_loop_plugin.speech.talker.fusing import why_not_fusable
from vllm_loop_plugin.speech.utterance import codebook_offsets

# The first codes and then all offset codes in one tensor, and each codebook's logits
_Outputs = tuple[torch.Tensor, list[torch.Tensor]]


def _graph_sizes(most: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, *range(256, most, 128))
    return [*(size for size in sizes if size < most), most]


class FrameStep:
    def __init__(self, model: Any, slots: Slots, vllm_config: Any) -> None:
        self._head, self._predictor = model.first_logits, model.talker.code_predictor
        self._slots = slots
        paths = tuned_paths(vllm_config)
        is_sampling_fused = paths.choose("fused sampling", why_no_gpu_kernels(vllm_config))
        self._draw = fused.draw if is_sampling_fused else reference.draw
        why_not = why_not_fusable(self._predictor.modules(), vllm_config)
        self._can_fuse = paths.choose("fused code predictor", why_not)
        most, like = slots.spare, slots.next_rows
        self._sizes = _graph_sizes(most)
        self._offsets = torch.tensor(codebook_offsets(len(slots.codebooks)), device=like.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, _Outputs]] = {}
        # The graphs' inputs, and what the host knows `_batch` to hold
        self._inputs = like.new_zeros(2 * most, like.shape[1])
        self._batch = torch.zeros(2 * most, dtype=torch.int32, device=like.device)
        self._next_plan = np.zeros(0)

    def padded(self, requests: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, requests)] if self._graphs else requests

    def __call__(
        self, hidden: torch.Tensor, plan: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """The first codes [requests, 1], all offset codes, and logits valid until the next call.

        `plan` is [slots or frames, padded requests].
        """
        requests, size = len(hidden), plan.shape[1]
        self._inputs[:requests] = hidden
        if not np.array_equal(plan, self._next_plan):
            async_tensor_h2d(plan.reshape(-1), out=self._batch[: 2 * size])
        self._next_plan = np.stack([plan[0], plan[1] + (plan[0] != self._slots.spare)])
        if size in self._graphs:
            graph, (codes, logits) = self._graphs[size]
            graph.replay()
        else:
            codes, logits = self._run(size)
        codes = codes.clone()  # vLLM reads them on another stream
        return codes[:requests, None], codes[size:].view(size, -1)[:requests], logits

    def capture(self, stream: torch.cuda.Stream) -> None:
        if self._graphs:  # vLLM asks again after it has measured memory; ours hold no paged cache
            return
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            self._batch.zero_()[:size] = self._slots.spare
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._run(size)  # compiles
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                outputs = self._run(size)
                graph.capture_end()
            self._graphs[size] = graph, outputs
        self._next_plan = np.zeros(0)

    def _run(self, size: int) -> _Outputs:
        slots, batch = self._slots, self._batch[: 2 * size].view(2, size)
        codes = batch.new_empty(size, len(slots.codebooks), dtype=torch.int64)
        # The first pass has two positions: the backbone's output, and the first code.
        both = self._inputs[: 2 * size]
        embedded = both[size:]
        cache = self._predictor.new_cache(size, both)
        logits = [self._head(both[:size]).contiguous()]
        for codebook, table in enumerate(slots.codebooks):
            if codebook == 1:
                logits.append(self._predictor(both, 0, cache, self._can_fuse))
            elif codebook > 1:
                logits.append(self._predictor(embedded, codebook, cache, self._can_fuse))
            self._draw(logits[-1], codebook, batch, slots.draws, table, codes, embedded)
        slots.feed_back(batch, codes)
        batch[1] += batch[0] != slots.spare  # usually the next step's plan, which saves a copy
        return torch.cat([codes[:, 0], (codes + self._offsets).view(-1)]), logits
