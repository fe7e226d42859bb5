"""How a speech request travels to the worker in `SamplingParams`, and how its codes come back."""

from typing import Any

import msgspec
import numpy as np
import torch
from typing_extensions import override
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.speech.config import SpeechConfig

NO_TOKEN = -1  # indexes the row of zeros at the end of each embedding table
_KEY = "vllm_loop_plugin_utterance"
_OFFSET_BITS = 16


class Sampling(msgspec.Struct, frozen=True):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class Utterance(msgspec.Struct, kw_only=True):
    """One engine request. The front end validates it, and the worker trusts it."""

    # Each input embedding ("row") of the prompt is a text embedding plus a codec embedding.
    text_ids: list[int]
    codec_ids: list[int]
    # After the prompt, each frame's input adds the next of these text tokens. The last repeats.
    trailing_ids: list[int]
    # Prompt rows that the request supplies, in FP32: Thinker hidden states, or their projections.
    given_at: list[int] = []
    given_rows: bytes = b""
    is_projected: bool = False
    positions: list[list[int]] | None = None  # [3, prompt rows]
    seed: int = 0
    first: Sampling = Sampling()  # for a frame's first code
    rest: Sampling = Sampling()  # for the codes from the code predictor
    banned_codes: list[int] = []
    # For debugging: frames that replace the sampled ones, and the name of a trace to record.
    forced_frames: list[list[int]] = []
    trace: str | None = None

    @classmethod
    def of(cls, params: SamplingParams | None, prompt_rows: int) -> "Utterance":
        """Unpacks the utterance. vLLM's warm-up requests carry none, and get a blank one."""
        packed = _packed(params)
        if packed is not None:
            utterance = msgspec.msgpack.decode(packed, type=cls)
            if len(utterance.text_ids) == prompt_rows:
                return utterance
        blank = [NO_TOKEN] * prompt_rows
        return cls(text_ids=blank, codec_ids=[0] * prompt_rows, trailing_ids=[NO_TOKEN])

    def given(self) -> torch.Tensor:
        values = np.frombuffer(self.given_rows, np.float32).copy()
        return torch.from_numpy(values).view(len(self.given_at), -1)

    def as_request(
        self, speech: SpeechConfig, max_frames: int, kind: RequestOutputKind
    ) -> tuple[dict[str, Any], SamplingParams]:
        """The prompt is only placeholders, because text ids lie outside the engine's vocabulary."""
        placeholders = [speech.codec_tokens["pad"]] * len(self.text_ids)
        return {"type": "token", "prompt_token_ids": placeholders}, SamplingParams(
            max_tokens=max_frames,
            stop_token_ids=[speech.codec_tokens["eos"]],
            ignore_eos=True,  # the text tokenizer's EOS id has no meaning among audio codes
            detokenize=False,
            logprobs=speech.num_codebooks - 1,
            flat_logprobs=True,
            output_kind=kind,
            extra_args={_KEY: msgspec.msgpack.encode(self)},
        )


def codebook_offsets(codebooks: int) -> np.ndarray:
    """Offsets that make a frame's codes distinct, for their way back as logprob token ids.

    vLLM 0.32 merges queued outputs through dicts keyed by these ids, which would drop equal codes.
    """
    return np.arange(codebooks) << _OFFSET_BITS


def frames_of(completion: Any, speech: SpeechConfig) -> np.ndarray:
    """[frames, codebooks] from a `CompletionOutput`, without the step that sampled the end code."""
    ids = completion.logprobs.token_ids[:] if completion.logprobs else []
    frames = np.array(ids, np.int64).reshape(-1, speech.num_codebooks)
    frames -= codebook_offsets(speech.num_codebooks)
    if (frames >> _OFFSET_BITS).any():  # each code carries its codebook's index in its high bits
        raise BrokenContractError("vLLM returned a frame's codes in another order")
    return frames[frames[:, 0] != speech.codec_tokens["eos"]]


def _packed(params: SamplingParams | None) -> bytes | None:
    """Accepts only bytes, which JSON cannot express, so `vllm_xargs` cannot forge an utterance."""
    packed = (params.extra_args or {}).get(_KEY) if params else None
    return packed if isinstance(packed, bytes) else None


class RejectTextRequests(LogitsProcessor):
    """Uses the only vLLM hook that validates requests in the front end. It changes no logits."""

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
