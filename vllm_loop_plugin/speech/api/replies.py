"""Speech as an HTTP response: a whole file, a stream of its bytes, or server-sent events."""

import asyncio
import base64
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import numpy as np
from fastapi.responses import Response, StreamingResponse
from starlette.types import Send

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.speech.api.request import HttpSpeechRequest
from vllm_loop_plugin.speech.api.script import CutOff
from vllm_loop_plugin.speech.audio.formats import MEDIA_TYPES, Encoder
from vllm_loop_plugin.speech.audio.tempo import Tempo

if TYPE_CHECKING:
    from vllm_loop_plugin.speech.api.streams import SpeechStreams

logger = compat.get_logger(__name__)


def _event(**fields: Any) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


class Reply:
    def __init__(self, request: HttpSpeechRequest, streams: "SpeechStreams") -> None:
        """Validates the request, or raises `BadRequest`. This can be slow: call it in a thread."""
        self._request, self._is_streamed = request, request.is_streamed
        self._script = streams.prompter.script(request)
        self._tempo = Tempo(request.speed)
        self._encoder = Encoder(request.response_format, self._is_streamed)
        self._chunks = streams.chunks(self._script)
        self._frames = 0
        self._finish_reason: str | None = None

    async def respond(self) -> Response:
        """Raises `CutOff` if the speech is cut off before anything has been sent."""
        media_type, pieces = MEDIA_TYPES[self._request.response_format], self._encoded()
        first = await anext(pieces)  # before the headers, so an early error can set the status
        if self._finish_reason is not None:
            self._check_end()
        if not self._is_streamed:
            await anext(pieces, None)
            headers = {"X-Finish-Reason": str(self._finish_reason)}
            return Response(first, headers=headers, media_type=media_type)
        if self._request.stream_format == "sse":
            return _Stream(self._events(first, pieces), media_type="text/event-stream")
        return _Stream(self._bytes(first, pieces), media_type=media_type)

    def _check_end(self) -> None:
        self._script.check_end(self._frames, self._finish_reason)

    def _write(self, samples: np.ndarray, final: bool) -> None:
        self._encoder.write(self._tempo.feed(samples, final))
        if final:
            self._encoder.close()

    async def _encoded(self) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(self._chunks):
            async for samples, frames, finish_reason in self._chunks:
                self._frames, self._finish_reason = frames, finish_reason
                final = finish_reason is not None
                await asyncio.to_thread(self._write, samples, final)
                if self._is_streamed and not final and (piece := self._encoder.take()):
                    yield piece
        yield self._encoder.take()

    async def _bytes(
        self, first: bytes, rest: AsyncGenerator[bytes, None]
    ) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(rest):
            yield first
            async for piece in rest:
                yield piece
        self._check_end()

    async def _events(
        self, first: bytes, rest: AsyncGenerator[bytes, None]
    ) -> AsyncGenerator[bytes, None]:
        try:
            async with contextlib.aclosing(self._bytes(first, rest)) as pieces:
                async for piece in pieces:
                    if piece:
                        audio = base64.b64encode(piece).decode()
                        yield _event(type="speech.audio.delta", audio=audio)
        except CutOff as error:
            yield _event(type="error", **error.body())
            return
        # The count leaves out `tts_eos` and `tts_pad`, which follow each part's text.
        tokens = sum(len(part.text_ids) + len(part.trailing_ids) - 2 for part in self._script.parts)
        usage = {"input_tokens": tokens, "output_tokens": self._frames}
        usage["total_tokens"] = sum(usage.values())
        yield _event(type="speech.audio.done", usage=usage, finish_reason=self._finish_reason)


class _Stream(StreamingResponse):
    body_iterator: AsyncGenerator[bytes, None]

    async def stream_response(self, send: Send) -> None:
        try:
            async with contextlib.aclosing(self.body_iterator):
                await super().stream_response(send)
        except CutOff as error:
            # The status is already sent, and raw audio cannot carry a message. Ending the response
            # without its final chunk makes the client report an error.
            logger.error("%s Its stream is broken off.", error)
