"""From the backbone's output to a whole frame: every pass and draw, as one CUDA graph."""

import bisect
from typing import Any

import torch

from vllm_loop_plugin.kernels.sampling import fused, reference
from vllm_loop_plugin.models.talker.fusing import can_fuse
from vllm_loop_plugin.models.talker.slots import Slots


def _graph_sizes(most: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, *range(256, most, 128))
    return [*(size for size in sizes if size < most), most]


class FrameStep:
    def __init__(self, predictor: Any, slots: Slots, uses_kernels: bool) -> None:
        self._predictor, self._slots = predictor, slots
        self._draw = fused.draw if uses_kernels else reference.draw
        self._can_fuse = uses_kernels and can_fuse(predictor.modules())
        most, like = slots.spare, slots.next_rows
        self._sizes = _graph_sizes(most)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]] = {}
        # The graphs' inputs, and one of their outputs
        self._batch = torch.zeros(2 * most, dtype=torch.int32, device=like.device)
        self._inputs = like.new_zeros(2 * most, like.shape[1])
        self._first_logits = like.new_zeros(most, len(slots.codebooks[0]))
        self._codes = self._batch.new_zeros(most, len(slots.codebooks))

    def padded(self, requests: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, requests)] if self._graphs else requests

    def __call__(
        self, hidden: torch.Tensor, first_logits: torch.Tensor, batch: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The codes [requests, codebooks] and each codebook's logits, valid until the next call.

        `batch` is [slots or frames, padded requests].
        """
        requests, size = len(hidden), batch.shape[1]
        self._inputs[:requests] = hidden
        self._first_logits[:requests] = first_logits
        self._batch[: 2 * size] = batch.view(-1)
        if size in self._graphs:
            graph, logits = self._graphs[size]
            graph.replay()
        else:
            logits = self._run(size)
        return self._codes[:requests], logits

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
                logits = self._run(size)
                graph.capture_end()
            self._graphs[size] = graph, logits

    def _run(self, size: int) -> list[torch.Tensor]:
        slots, batch, codes = self._slots, self._batch[: 2 * size].view(2, size), self._codes[:size]
        # The first pass has two positions: the backbone's output, and the first code.
        both = self._inputs[: 2 * size]
        embedded = both[size:]
        cache = self._predictor.new_cache(size, both)
        logits = [self._first_logits[:size]]
        for codebook, table in enumerate(slots.codebooks):
            if codebook == 1:
                logits.append(self._predictor(both, 0, cache, self._can_fuse))
            elif codebook > 1:
                logits.append(self._predictor(embedded, codebook, cache, self._can_fuse))
            self._draw(logits[-1], codebook, batch, slots.draws, table, codes, embedded)
        slots.feed_back(batch, codes)
        return logits
