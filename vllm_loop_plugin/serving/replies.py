"""Speech as an HTTP response: a whole file, a stream of its bytes, or server-sent events."""

import asyncio
import base64
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from fastapi.responses import Response, StreamingResponse
from starlette.types import Message, Send

from vllm_loop_plugin import compat
from vllm_loop_plugin.models.talker.utterance import Utterance
from vllm_loop_plugin.serving.formats import MEDIA_TYPES, Encoder
from vllm_loop_plugin.serving.request import BadRequest, HttpSpeechRequest

if TYPE_CHECKING:
    from vllm_loop_plugin.serving.streams import SpeechStreams

logger = compat.get_logger(__name__)


def _event(**fields: Any) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


class Reply:
    def __init__(
        self,
        request: HttpSpeechRequest,
        streams: "SpeechStreams",
        utterance: Utterance,
        max_frames: int,
    ) -> None:
        try:
            self._encoder = Encoder(request.response_format)
        except ValueError as error:
            raise BadRequest(str(error), "response_format") from None
        self._request, self._is_streamed = request, request.is_streamed
        self._chunks = streams.chunks(utterance, max_frames)
        self._input_tokens = len(utterance.text_ids) + len(utterance.trailing_ids) - 2
        self._frames = 0
        self._finish_reason: str | None = None

    async def respond(self) -> Response:
        media_type, pieces = MEDIA_TYPES[self._request.response_format], self._encoded()
        first = await anext(pieces)  # an early failure still gets its status
        if not self._is_streamed:
            await anext(pieces, None)
            headers = {"X-Finish-Reason": str(self._finish_reason)}
            return Response(first, headers=headers, media_type=media_type)
        if self._request.stream_format == "sse":
            return _Stream(self, self._events(first, pieces), "text/event-stream")
        return _Stream(self, self._bytes(first, pieces), media_type)

    @property
    def must_break_off(self) -> bool:
        """Bare bytes have no other way to tell of a cut that the client did not ask for."""
        request = self._request
        is_asked = "max_frames" in request.model_fields_set and self._frames == request.max_frames
        return self._finish_reason == "length" and not is_asked and request.stream_format != "sse"

    async def _encoded(self) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(self._chunks):
            async for samples, frames, finish_reason in self._chunks:
                self._frames, self._finish_reason = frames, finish_reason
                if len(samples):
                    await asyncio.to_thread(self._encoder.write, samples)
                if self._is_streamed and (piece := self._encoder.take()):
                    yield piece
        self._encoder.close()
        yield self._encoder.take()

    async def _bytes(
        self, first: bytes, rest: AsyncGenerator[bytes, None]
    ) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(rest):
            yield first
            async for piece in rest:
                yield piece

    async def _events(
        self, first: bytes, rest: AsyncGenerator[bytes, None]
    ) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(self._bytes(first, rest)) as pieces:
            async for piece in pieces:
                if piece:
                    yield _event(type="speech.audio.delta", audio=base64.b64encode(piece).decode())
        usage = {"input_tokens": self._input_tokens, "output_tokens": self._frames}
        usage["total_tokens"] = sum(usage.values())
        yield _event(type="speech.audio.done", usage=usage, finish_reason=self._finish_reason)


class _Stream(StreamingResponse):
    def __init__(self, reply: Reply, body: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__(body, media_type=media_type)
        self._reply, self._body = reply, body

    async def stream_response(self, send: Send) -> None:
        async def send_unless_cut_off(message: Message) -> None:
            if message.get("more_body", True) or not self._reply.must_break_off:
                await send(message)
            else:
                logger.warning("Speech reached the length limit, so its stream is left unfinished.")

        async with contextlib.aclosing(self._body):
            await super().stream_response(send_unless_cut_off)
