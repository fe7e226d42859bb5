"""Streams a request's audio, chunk by chunk, from the server's async engine."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from vllm.sampling_params import RequestOutputKind

from vllm_loop_plugin.speech.api.prompts import Prompter
from vllm_loop_plugin.speech.api.script import Script
from vllm_loop_plugin.speech.audio.vocoder import Vocoder, chunk_ends
from vllm_loop_plugin.speech.utterance import frames_of


class Chunk(NamedTuple):
    samples: np.ndarray
    frames: int  # the total so far
    finish_reason: str | None = None  # set in the last chunk, which may have no samples


class SpeechStreams:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.prompter = Prompter(engine.model_config, engine.renderer.tokenizer)
        # All streams share one decoding thread, because cuDNN's plan cache is per thread.
        self._decoding = ThreadPoolExecutor(1, "code2wav")
        self._vocoder = self._decoding.submit(Vocoder.load, engine.vllm_config).result()

    async def chunks(self, script: Script) -> AsyncGenerator[Chunk, None]:
        """Yields the audio as it is generated. Closing the generator aborts the engine request.

        The parts' frames are decoded as one sequence, so that there is no click between them.
        """
        speech, ends = self.prompter.speech, chunk_ends()
        codes = np.empty((0, speech.num_codebooks), np.int64)
        frames, start, end, reason = 0, 0, next(ends), None
        for part in script.parts:
            allowed = script.frames_allowed(frames)
            codes = np.concatenate([codes[:frames], np.empty((allowed, codes.shape[1]), np.int64)])
            request = part.as_request(speech, allowed, RequestOutputKind.DELTA)
            outputs = self._engine.generate(*request, f"speech-{uuid.uuid4().hex}")
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    (completion,) = output.outputs
                    fresh, reason = frames_of(completion, speech), completion.finish_reason
                    codes[frames : frames + len(fresh)] = fresh
                    frames += len(fresh)
                    while frames >= end:
                        yield Chunk(await self._decode(codes[:end], start), end)
                        start, end = end, next(ends)
            if reason != "stop":
                break
        rest = await self._decode(codes[:frames], start) if frames > start else np.zeros(0)
        yield Chunk(rest, frames, reason)

    async def _decode(self, codes: np.ndarray, start: int) -> np.ndarray:
        return await asyncio.wrap_future(self._decoding.submit(self._vocoder.chunk, codes, start))
