"""`POST /v1/audio/speech` and `GET /v1/audio/voices`, as a vLLM endpoint plugin."""

import asyncio
import json
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from vllm_loop_plugin.base.validation import short_repr
from vllm_loop_plugin.speech.api.prompts import require_talker
from vllm_loop_plugin.speech.api.replies import Reply
from vllm_loop_plugin.speech.api.request import BadRequest, HttpSpeechRequest
from vllm_loop_plugin.speech.config import is_talker

if TYPE_CHECKING:
    from vllm_loop_plugin.speech.api.streams import SpeechStreams

MAX_BODY_BYTES = 128 << 20  # fits BF16 Thinker hidden states for 24,000 tokens, in base64


class SpeechRoutes:
    name = "vllm_loop_plugin"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        app.post("/v1/audio/speech")(create_speech)
        app.get("/v1/audio/voices")(list_voices)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        state.speech_streams = None
        if engine_client is not None and is_talker(engine_client.model_config):
            from vllm_loop_plugin.speech.api.streams import SpeechStreams  # imports Code2Wav

            state.speech_streams = SpeechStreams(engine_client)


async def list_voices(raw_request: Request) -> Response:
    try:
        prompter = _streams(raw_request).prompter
    except BadRequest as error:
        return _refusal(error)
    voices = [{"id": voice, "name": voice.title()} for voice in sorted(prompter.speech.voices)]
    listing = {"voices": voices, "default": prompter.default_voice, "aliases": prompter.aliases}
    return JSONResponse(listing)


async def create_speech(raw_request: Request) -> Response:
    try:
        streams = _streams(raw_request)
        body = await _read_body(raw_request)
        request = await asyncio.to_thread(_parse, body)
        models = raw_request.app.state.openai_serving_models
        if request.model is not None and not models.is_base_model(request.model):
            message = (
                f"model is {short_repr(request.model)}. Use {models.model_name()!r}, or give the "
                "server that name with --served-model-name."
            )
            return _refusal(BadRequest(message, "model"), HTTPStatus.NOT_FOUND)
        reply = await asyncio.to_thread(Reply, request, streams)
        return await _respond(reply, raw_request)
    except BadRequest as error:
        return _refusal(error)
    except ClientDisconnect:
        return Response(status_code=HTTPStatus.BAD_REQUEST)


def _streams(raw_request: Request) -> "SpeechStreams":
    state = raw_request.app.state
    if state.speech_streams is None:
        require_talker(state.vllm_config.model_config)
        raise BadRequest("This server has no engine. Use one started with `vllm serve`.")
    return state.speech_streams


async def _read_body(raw_request: Request) -> bytearray:
    body = bytearray()
    async for part in raw_request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            limit = f"{MAX_BODY_BYTES >> 20} MiB"
            raise BadRequest(f"The request is over {limit}. Shorten context.", "context")
    return body


def _parse(body: bytearray) -> HttpSpeechRequest:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not JSON ({error!s:.100}). Send an object.") from None
    return HttpSpeechRequest.parse(fields)


def _refusal(error: BadRequest, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> Response:
    # JSONResponse would fail if the message quotes a lone surrogate from the request.
    return Response(json.dumps(error.body(status)), status, media_type="application/json")


@with_cancellation
async def _respond(reply: Reply, raw_request: Request) -> Response:
    return await reply.respond()
