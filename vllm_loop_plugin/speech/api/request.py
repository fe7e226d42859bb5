"""The fields of a request for speech, which the route and `speak` share."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from vllm_loop_plugin.base.validation import closest, short_repr

MAX_CHARACTERS = 4096  # OpenAI's limit

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class BadRequest(ValueError):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def body(self, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> dict[str, Any]:
        """The JSON body of the response, in the format of OpenAI's errors."""
        kind = status.phrase.replace(" ", "") + "Error"
        details = {"message": str(self), "type": kind, "param": self.field, "code": status.value}
        return {"error": details}


class SpeechRequest(BaseModel):
    """The sampling defaults are those of Qwen3-Omni's reference implementation."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    input: Text
    voice: str | None = None
    user_turns: Annotated[list[Text], Field(max_length=64, fail_fast=True)] | None = None
    context: Any = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.9
    top_k: Annotated[int, Field(ge=-1, le=1 << 24)] = 50
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.05
    banned_codes: Annotated[list[int], Field(max_length=1 << 16, fail_fast=True)] = []
    greedy_predictor: bool = False
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    max_frames: Annotated[int, Field(ge=1)] | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0

    @field_validator("input")
    @classmethod
    def _has_text(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("Give some text to speak")
        return text

    @field_validator("voice", mode="before")
    @classmethod
    def _voice_by_id(cls, voice: object) -> object:
        return voice.get("id", voice) if isinstance(voice, dict) else voice

    @classmethod
    def parse(cls, fields: object) -> Self:
        """Validates `fields`, or raises `BadRequest`. A field that is None takes its default."""
        if not isinstance(fields, Mapping):
            raise BadRequest(f"The request is {short_repr(fields)}. Send an object with `input`.")
        for name in fields:
            if name not in cls.model_fields:
                meant = closest(name, cls.model_fields)
                remedy = f"Did you mean {meant!r}?" if meant else "Remove it."
                raise BadRequest(f"The field {short_repr(name)} is unknown. {remedy}")
        try:
            return cls(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as errors:
            error = errors.errors()[0]
        name = str(error["loc"][0])
        if error["type"] == "missing":
            raise BadRequest(f"{name} is missing. Add it.", name)
        remedy = error["msg"].removeprefix("Value error, ")
        if name == "input" and error["type"] == "string_too_long":
            remedy += ". Split it into several requests"
        raise BadRequest(f"{name} is {short_repr(fields[name])}. {remedy}.", name)


class HttpSpeechRequest(SpeechRequest):
    model: str | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    stream: bool | None = None
    instructions: str = ""

    @field_validator("instructions")
    @classmethod
    def _has_no_instructions(cls, instructions: str) -> str:
        if instructions:
            raise ValueError("The model takes no instructions. Remove them, or try user_turns")
        return instructions

    @property
    def is_streamed(self) -> bool:
        if self.stream is None:  # PCM streams by default: it has no header to fill in at the end
            return self.stream_format is not None or self.response_format == "pcm"
        if not self.stream and self.stream_format == "sse":
            raise BadRequest("stream is false, but sse is a stream. Remove one.", "stream")
        return self.stream
