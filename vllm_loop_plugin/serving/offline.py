"""`vllm_loop_plugin.speak`: a batch of texts to audio, on an `LLM`."""

import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from vllm.sampling_params import RequestOutputKind

from vllm_loop_plugin.models.talker.utterance import Utterance, frames_of
from vllm_loop_plugin.serving.formats import SAMPLE_RATE
from vllm_loop_plugin.serving.prompts import Prompter
from vllm_loop_plugin.serving.request import SpeechRequest
from vllm_loop_plugin.serving.vocoder import Vocoder

_PARTS: "weakref.WeakKeyDictionary[Any, tuple[Prompter, Vocoder]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Speech:
    audio: np.ndarray  # FP32, mono
    codes: np.ndarray  # [frames, codebooks]
    finish_reason: str  # "stop", or "length" if it was cut off
    trace: dict[str, torch.Tensor] | None = None
    sample_rate: int = SAMPLE_RATE


def speak(
    llm: Any,
    texts: str | Sequence[str | Mapping[str, Any]],
    *,
    trace: bool = False,
    **settings: Any,
) -> list[Speech]:
    """Speaks each text. `llm` was started with `config_format="qwen3_omni_talker"`.

    `settings` are the fields in docs/speech.md, such as `voice` and `seed`. A text with settings
    of its own is a dict, with the text under `input`. `trace` also returns the logits, and the
    hidden states at `capture_layers`.
    """
    prompter, _ = parts_of(llm)
    listed = [texts] if isinstance(texts, str | Mapping) else texts
    fields = (text if isinstance(text, Mapping) else {"input": text} for text in listed)
    prompts = [prompter.prompt(SpeechRequest.parse({**settings, **own})) for own in fields]
    return speak_prompts(llm, prompts, trace)


def parts_of(llm: Any) -> tuple[Prompter, Vocoder]:
    if llm not in _PARTS:
        prompter = Prompter(llm.model_config, llm.llm_engine.tokenizer)
        _PARTS[llm] = prompter, Vocoder.load(llm.llm_engine.vllm_config)
    return _PARTS[llm]


def speak_prompts(llm: Any, prompts: list[tuple[Utterance, int]], trace: bool) -> list[Speech]:
    prompter, _ = parts_of(llm)
    requests = []
    for utterance, max_frames in prompts:
        utterance.trace = uuid.uuid4().hex if trace else None
        kind = RequestOutputKind.FINAL_ONLY
        requests.append(utterance.as_request(prompter.speech, max_frames, kind))
    outputs = llm.generate([r[0] for r in requests], [r[1] for r in requests], use_tqdm=False)
    return [speech_of(llm, u, output) for (u, _), output in zip(prompts, outputs, strict=True)]


def speech_of(llm: Any, utterance: Utterance, output: Any) -> Speech:
    (prompter, vocoder), (completion,) = parts_of(llm), output.outputs
    codes = frames_of(completion, prompter.speech)
    trace = _take_trace(llm, utterance, len(completion.token_ids)) if utterance.trace else None
    return Speech(vocoder.decode(codes), codes, completion.finish_reason, trace)


def _take_trace(llm: Any, utterance: Utterance, steps: int) -> dict[str, torch.Tensor]:
    """Without the step that async scheduling may have run past the end."""
    tensors = safetensors.torch.load(llm.collective_rpc("take_trace", args=(utterance.trace,))[0])
    rows = len(utterance.text_ids) + steps - 1
    return {
        name: tensor[: steps if name.endswith("logits") else rows]
        for name, tensor in tensors.items()
    }
