"""What the front end tells the worker of one request, and how the two are kept from all others."""

from typing import Any

import msgspec
import numpy as np
import torch
from typing_extensions import override
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.speech.config import SpeechConfig

NOTHING = -1  # as an id: the last row of each table, which is zeros
_KEY = "vllm_loop_plugin_utterance"
_OFFSET_BITS = 16


class Sampling(msgspec.Struct, frozen=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class Utterance(msgspec.Struct, kw_only=True):
    """Checked by the front end: the worker trusts it."""

    # A prompt row is the sum of a text token's row and a codec token's.
    text_ids: list[int]
    codec_ids: list[int]
    # The text token that joins each frame. The last one goes on for ever.
    trailing_ids: list[int]
    # Prompt rows that are given instead, in FP32: the Thinker's hidden states, or projected ones.
    given_at: list[int] = []
    given_rows: bytes = b""
    is_projected: bool = False
    positions: list[list[int]] | None = None  # [3, prompt rows]
    seed: int = 0
    first: Sampling = Sampling()  # of a frame's first code
    rest: Sampling = Sampling()
    banned_codes: list[int] = []
    # For debugging: frames to take in place of those drawn, and a name to keep a trace under.
    forced_frames: list[list[int]] = []
    trace: str | None = None

    @classmethod
    def of(cls, params: SamplingParams | None, prompt_rows: int) -> "Utterance":
        """vLLM's warm-up requests carry none, and get a blank one."""
        packed = _packed(params)
        if packed is not None:
            utterance = msgspec.msgpack.decode(packed, type=cls)
            if len(utterance.text_ids) == prompt_rows:
                return utterance
        blank = [NOTHING] * prompt_rows
        return cls(text_ids=blank, codec_ids=[0] * prompt_rows, trailing_ids=[NOTHING])

    def given(self) -> torch.Tensor:
        values = np.frombuffer(self.given_rows, np.float32).copy()
        return torch.from_numpy(values).view(len(self.given_at), -1)

    def as_request(
        self, speech: SpeechConfig, max_frames: int, kind: RequestOutputKind
    ) -> tuple[dict[str, Any], SamplingParams]:
        """The prompt only holds places: text ids lie outside the engine's vocabulary."""
        places = [speech.codec_tokens["pad"]] * len(self.text_ids)
        return {"type": "token", "prompt_token_ids": places}, SamplingParams(
            max_tokens=max_frames,
            stop_token_ids=[speech.codec_tokens["eos"]],
            ignore_eos=True,  # the tokenizer's
            detokenize=False,
            logprobs=speech.num_codebooks - 1,
            flat_logprobs=True,
            output_kind=kind,
            extra_args={_KEY: msgspec.msgpack.encode(self)},
        )


def codebook_offsets(codebooks: int) -> np.ndarray:
    """Added to a frame's codes on their way out, so that no two are equal.

    When outputs wait for their reader, vLLM 0.32 joins them through dicts keyed by these ids.
    """
    return np.arange(codebooks) << _OFFSET_BITS


def frames_of(completion: Any, speech: SpeechConfig) -> np.ndarray:
    """[frames, codebooks] from a `CompletionOutput`, without the step that drew the end code."""
    ids = completion.logprobs.token_ids[:] if completion.logprobs else []
    frames = np.array(ids, np.int64).reshape(-1, speech.num_codebooks)
    frames -= codebook_offsets(speech.num_codebooks)
    if (frames >> _OFFSET_BITS).any():  # each code carries its codebook's number
        raise BrokenContractError("vLLM returned a frame's codes in another order")
    return frames[frames[:, 0] != speech.codec_tokens["eos"]]


def _packed(params: SamplingParams | None) -> bytes | None:
    """JSON has no bytes, so no other route can forge one."""
    packed = (params.extra_args or {}).get(_KEY) if params else None
    return packed if isinstance(packed, bytes) else None


class OnlyUtterances(LogitsProcessor):
    """vLLM's one hook that sees each request in the front end, where an error is harmless."""

    @classmethod
    @override
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        if _packed(sampling_params) is None:
            raise ValueError(
                "This model writes speech, not text. Use POST /v1/audio/speech (the server needs "
                "VLLM_PLUGINS=vllm_loop_plugin), or vllm_loop_plugin.speak."
            )

    @override
    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        return logits
