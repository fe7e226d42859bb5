"""Turns a request for speech into the Talker's prompts, and checks it against the model."""

import json
import secrets
from typing import Any

import torch
from msgspec.structs import replace
from tokenizers import Tokenizer

from vllm_loop_plugin.base.validation import short_repr
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT
from vllm_loop_plugin.speech.api.context import Context, read_context
from vllm_loop_plugin.speech.api.request import BadRequest, SpeechRequest
from vllm_loop_plugin.speech.api.script import Script
from vllm_loop_plugin.speech.api.sentences import split_text
from vllm_loop_plugin.speech.config import MAX_FRAMES, SpeechConfig, is_talker
from vllm_loop_plugin.speech.utterance import NO_TOKEN, Sampling, Utterance

DEFAULT_VOICE = "ethan"
DEFAULT_USER_TURN = "Read this aloud."
# OpenAI's clients send these voice names. The voices that serve them do not sound like OpenAI's.
_ALIASES = {
    "ethan": ("alloy", "cedar", "echo", "onyx"),
    "chelsie": ("coral", "marin", "nova", "sage", "shimmer"),
    "aiden": ("ash", "ballad", "fable", "verse"),
}
_PREDICTOR_SAMPLING = Sampling(temperature=1.0, top_k=50, top_p=0.8)
_LOWEST_TEMPERATURE = 1e-5  # sampling is greedy below this, as in vLLM
# Splitting a long text budgets this many frames (1.28 s) per token. Normal speech needs about
# four, so the margin covers slow speech, numbers and pauses.
_FRAMES_PER_TOKEN = 16
_MIN_PART_TOKENS = 16  # parts of a word or two would not sound like a sentence


def require_talker(model_config: Any) -> None:
    if not is_talker(model_config):
        raise BadRequest(
            f"{model_config.served_model_name} is not a Talker, so it cannot speak. Start vLLM on "
            f"Qwen3-Omni with --config-format {TALKER_CONFIG_FORMAT}.",
            "model",
        )


def _without_special_tokens(tokenizer: Any) -> Tokenizer:
    """A copy that treats added tokens as text. `split_special_tokens` would still match <think>."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            "Speech needs the checkpoint's tokenizer. Remove --skip-tokenizer-init and "
            "--tokenizer-mode."
        )
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    bare: dict[str, Any] = dict.fromkeys(["truncation", "padding", "post_processor"])
    return Tokenizer.from_str(json.dumps(stored | bare | {"added_tokens": []}))


class Prompter:
    def __init__(self, model_config: Any, tokenizer: Any) -> None:
        require_talker(model_config)
        self._model_config = model_config
        self._tokenizer = _without_special_tokens(tokenizer)
        self.speech = SpeechConfig.of(model_config.hf_config)
        if not self._encode("\n"):  # transformers makes an empty tokenizer where it finds no files
            raise ValueError(
                f"{model_config.tokenizer} has no tokenizer files. Download them, or name their "
                "folder with --tokenizer."
            )
        voices = self.speech.voices
        self.default_voice = DEFAULT_VOICE if DEFAULT_VOICE in voices else next(iter(voices))
        self.aliases = {
            alias: voice if voice in voices else self.default_voice
            for voice, aliases in _ALIASES.items()
            for alias in aliases
            if alias not in voices
        }

    def script(self, request: SpeechRequest) -> Script:
        text, codec = self.speech.text_tokens, self.speech.codec_tokens
        context = self._context(request)
        opening = [*context.text_ids, text["im_start"], text["assistant"], *self._encode("\n")]
        codec_ids = [NO_TOKEN] * len(opening)
        codec_ids += [codec["nothink"], codec["think_bos"], codec["think_eos"]]
        codec_ids += [self._speaker(request.voice), codec["pad"], codec["bos"]]
        positions, length = context.positions, len(codec_ids)
        if positions is not None:
            own = torch.arange(length - positions.shape[1]) + positions.max() + 1
            positions = torch.cat([positions, own.expand(3, -1)], 1)
            length = max(length, int(own[-1]) + 1)
        limit = self._model_config.max_model_len
        if length >= limit:
            raise BadRequest(
                f"The prompt takes {length} positions, which leaves none of {limit} for speech. "
                "Shorten user_turns or context, or raise --max-model-len.",
                "user_turns" if request.context is None else "context",
            )
        first, rest = _sampling(request)
        shared = Utterance(  # what all parts have in common
            text_ids=[*opening, *[text["tts_pad"]] * 4, text["tts_bos"]],
            codec_ids=codec_ids,
            trailing_ids=[text["tts_eos"], text["tts_pad"]],
            given_at=[row for row, token in enumerate(context.text_ids) if token == NO_TOKEN],
            given_rows=b"" if context.given is None else context.given.numpy().tobytes(),
            is_projected=context.is_projected,
            positions=None if positions is None else positions.tolist(),
            seed=secrets.randbits(63) if request.seed is None else request.seed,
            first=first,
            rest=rest,
            banned_codes=self._banned(request.banned_codes),
        )
        max_part_frames = min(MAX_FRAMES, limit - length)
        parts = [
            replace(
                shared,
                text_ids=[*shared.text_ids, spoken[0]],
                trailing_ids=[*spoken[1:], *shared.trailing_ids],
            )
            for spoken in self._parts(request, max_part_frames)
        ]
        return Script(parts, max_part_frames, request.max_frames)

    def _parts(self, request: SpeechRequest, max_part_frames: int) -> list[list[int]]:
        """Tokenizes `input`, split into parts that can each be spoken in `max_part_frames`."""
        text, tokens = request.input, self._encode(request.input, "input")
        if not tokens:
            raise BadRequest("input has no tokens. Give some text to speak.", "input")
        if request.max_frames is not None and request.max_frames <= max_part_frames:
            # The request's `max_frames` ends the speech first, so there is no need to split. Each
            # frame consumes one token, so tokens beyond MAX_FRAMES would never be read.
            return [tokens[:MAX_FRAMES]]
        max_tokens = max(max_part_frames // _FRAMES_PER_TOKEN, _MIN_PART_TOKENS)
        if len(tokens) <= max_tokens:
            return [tokens]
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        texts = split_text(text, [start for start, _ in offsets], max_tokens)
        return [part for each in texts if (part := self._encode(each, "input"))]

    def _encode(self, text: str, field: str | None = None) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if max(ids, default=0) >= self.speech.text_vocab_size:
            raise BadRequest(
                "The tokenizer has tokens that the model lacks. Use the model's own tokenizer.",
                field,
            )
        return ids

    def _context(self, request: SpeechRequest) -> Context:
        config, text = self._model_config, self.speech.text_tokens
        if request.context is not None:
            if request.user_turns is not None:
                raise BadRequest("context holds the user's turns. Remove user_turns.", "user_turns")
            hidden_size = config.hf_config.hidden_size
            return read_context(request.context, self.speech, hidden_size, config.max_model_len)
        ids = []
        for turn in [DEFAULT_USER_TURN] if request.user_turns is None else request.user_turns:
            ids += [text["im_start"], text["user"], *self._encode(f"\n{turn}", "user_turns")]
            ids += [text["im_end"], *self._encode("\n")]
        return Context(ids)

    def _speaker(self, voice: str | None) -> int:
        name = self.default_voice if voice is None else voice.lower()
        name = self.aliases.get(name, name)
        if name not in self.speech.voices:
            voices, aliases = map(", ".join, (sorted(self.speech.voices), sorted(self.aliases)))
            remedy = f"Use one of: {voices}; or an alias: {aliases}."
            raise BadRequest(f"voice is {short_repr(voice)}. {remedy}", "voice")
        return self.speech.voices[name]

    def _banned(self, codes: list[int]) -> list[int]:
        size, end = self.speech.codebook_size, self.speech.codec_tokens["eos"]
        if not set(codes) < {*range(size), end}:
            raise BadRequest(
                f"banned_codes is {short_repr(codes)}. List some, but not all, of the codes 0 to "
                f"{size - 1} and the end code {end}.",
                "banned_codes",
            )
        return codes


def _sampling(request: SpeechRequest) -> tuple[Sampling, Sampling]:
    temperature = request.temperature if request.temperature >= _LOWEST_TEMPERATURE else 0.0
    top_p = max(request.top_p, 1e-6)  # a smaller value could round to 0 in FP32
    first = Sampling(temperature, request.top_k, top_p, request.repetition_penalty)
    return first, Sampling() if request.greedy_predictor or not temperature else _PREDICTOR_SAMPLING
