"""Samples a frame's codes in one CUDA graph: the codec head, then each code predictor pass."""

import bisect
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.kernels.runtime.support import why_no_gpu_kernels
from vllm_loop_plugin.speech.engine.slots import Slots
from vllm_loop_plugin.speech.kernels.sampling import fused, reference
from vllm_loop_plugin.speech.talker.fusing import why_not_fusable
from vllm_loop_plugin.speech.utterance import codebook_offsets

# One tensor with the first codes followed by all offset codes, and the logits of each codebook.
_Outputs = tuple[torch.Tensor, list[torch.Tensor]]


def _graph_sizes(max_size: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, *range(256, max_size, 128))
    return [*(size for size in sizes if size < max_size), max_size]


class FrameStep:
    def __init__(self, model: Any, slots: Slots, vllm_config: Any) -> None:
        self._head, self._predictor = model.first_logits, model.talker.code_predictor
        self._slots, self._padding_slot = slots, slots.padding_slot
        paths = tuned_paths(vllm_config)
        is_sampling_fused = paths.choose("fused sampling", why_no_gpu_kernels(vllm_config))
        self._draw = fused.draw if is_sampling_fused else reference.draw
        why_not = why_not_fusable(self._predictor.modules(), vllm_config)
        self._can_fuse = paths.choose("fused code predictor", why_not)
        max_size, like = slots.padding_slot, slots.next_rows
        self._sizes = _graph_sizes(max_size)
        self._offsets = torch.tensor(codebook_offsets(len(slots.codebooks)), device=like.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, _Outputs]] = {}
        # The graphs' static inputs. `_batch_on_host` mirrors `_batch`, to skip needless copies.
        self._inputs = like.new_zeros(2 * max_size, like.shape[1])
        self._batch = torch.zeros(2 * max_size, dtype=torch.int32, device=like.device)
        self._batch_on_host = np.zeros(0)

    def padded(self, requests: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, requests)] if self._graphs else requests

    def __call__(
        self, hidden: torch.Tensor, batch: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """Returns the first codes [requests, 1], all offset codes, and logits (valid for one step).

        `batch` is [2, padded requests]: each request's slot, and the index of its frame.
        """
        requests, size = len(hidden), batch.shape[1]
        self._inputs[:requests] = hidden
        if not np.array_equal(batch, self._batch_on_host):
            async_tensor_h2d(batch.reshape(-1), out=self._batch[: 2 * size])
        self._batch_on_host = np.stack([batch[0], batch[1] + (batch[0] != self._padding_slot)])
        if size in self._graphs:
            graph, (codes, logits) = self._graphs[size]
            graph.replay()
        else:
            codes, logits = self._run(size)
        codes = codes.clone()  # vLLM copies them on another stream, during the next replay
        return codes[:requests, None], codes[size:].view(size, -1)[:requests], logits

    def capture(self, stream: torch.cuda.Stream) -> None:
        if self._graphs:  # captured during memory profiling; still valid, as they use no KV cache
            return
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            self._batch.zero_()[:size] = self._padding_slot
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._run(size)  # warm-up, which compiles the kernels
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                outputs = self._run(size)
                graph.capture_end()
            self._graphs[size] = graph, outputs
        self._batch_on_host = np.zeros(0)

    def _run(self, size: int) -> _Outputs:
        slots, batch = self._slots, self._batch[: 2 * size].view(2, size)
        codes = batch.new_empty(size, len(slots.codebooks), dtype=torch.int64)
        # The predictor's first pass has two positions: the backbone's output and the first code.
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
        batch[1] += batch[0] != slots.padding_slot  # advance each frame index for the next step
        return torch.cat([codes[:, 0], (codes + self._offsets).view(-1)]), logits
