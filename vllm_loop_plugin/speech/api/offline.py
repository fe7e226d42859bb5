"""`vllm_loop_plugin.speak`: turns a batch of texts into audio with an offline `LLM`."""

import itertools
import uuid
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from vllm.sampling_params import RequestOutputKind

from vllm_loop_plugin.speech.api.prompts import Prompter
from vllm_loop_plugin.speech.api.request import SpeechRequest
from vllm_loop_plugin.speech.api.script import CutOff, Script
from vllm_loop_plugin.speech.audio.pyav import SAMPLE_RATE
from vllm_loop_plugin.speech.audio.tempo import Tempo
from vllm_loop_plugin.speech.audio.vocoder import Vocoder
from vllm_loop_plugin.speech.utterance import Utterance, frames_of

_FRONT_ENDS: MutableMapping[Any, tuple[Prompter, Vocoder]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Speech:
    audio: np.ndarray  # FP32, mono
    codes: np.ndarray  # [frames, codebooks]
    finish_reason: str  # "stop", or "length" if it was cut off
    trace: dict[str, torch.Tensor] | None = None
    sample_rate: int = SAMPLE_RATE


class UnfinishedSpeech(ValueError):
    """Some speech was cut off. `speeches` has the result for every text, so that none is lost."""

    def __init__(self, message: str, speeches: Sequence[Speech] = ()) -> None:
        super().__init__(message)
        self.speeches = speeches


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

    Speech that is cut off, other than by its own `max_frames`, raises a `ValueError` that has all
    results in its `speeches`.
    """
    prompter, _ = front_end_of(llm)
    listed = [texts] if isinstance(texts, str | Mapping) else texts
    fields = (text if isinstance(text, Mapping) else {"input": text} for text in listed)
    requests = [SpeechRequest.parse({**settings, **own}) for own in fields]
    scripts = [prompter.script(request) for request in requests]
    tempos = [Tempo(request.speed) for request in requests]
    speeches = [
        replace(speech, audio=tempo.feed(speech.audio, final=True))
        for speech, tempo in zip(speak_scripts(llm, scripts, trace), tempos, strict=True)
    ]
    for index, (script, speech) in enumerate(zip(scripts, speeches, strict=True)):
        try:
            script.check_end(len(speech.codes), speech.finish_reason)
        except CutOff as error:
            which = f"texts[{index}]: " if len(speeches) > 1 else ""
            raise UnfinishedSpeech(f"{which}{error}", speeches) from None
    return speeches


def front_end_of(llm: Any) -> tuple[Prompter, Vocoder]:
    if llm not in _FRONT_ENDS:
        prompter = Prompter(llm.model_config, llm.llm_engine.tokenizer)
        _FRONT_ENDS[llm] = prompter, Vocoder.load(llm.llm_engine.vllm_config)
    return _FRONT_ENDS[llm]


def speak_scripts(llm: Any, scripts: list[Script], trace: bool) -> list[Speech]:
    """Runs every part of every script in one batch."""
    prompter, _ = front_end_of(llm)
    requests = []
    for script in scripts:
        for part in script.parts:
            part.trace = uuid.uuid4().hex if trace else None
            kind = RequestOutputKind.FINAL_ONLY
            requests.append(part.as_request(prompter.speech, script.frames_allowed(0), kind))
    outputs = iter(llm.generate([r[0] for r in requests], [r[1] for r in requests], use_tqdm=False))
    return [speech_of(llm, each, [*itertools.islice(outputs, len(each.parts))]) for each in scripts]


def speech_of(llm: Any, script: Script, outputs: list[Any]) -> Speech:
    """Joins the outputs of a script's parts, up to the first part that is cut off."""
    prompter, vocoder = front_end_of(llm)
    completions = [output.outputs[0] for output in outputs]
    codes = np.empty((0, prompter.speech.num_codebooks), np.int64)
    for completion in completions:
        fresh, allowed = frames_of(completion, prompter.speech), script.frames_allowed(len(codes))
        codes = np.concatenate([codes, fresh[:allowed]])
        # The parts ran concurrently, so `max_frames` is applied to their total only here.
        reason = "length" if len(fresh) >= allowed else completion.finish_reason
        if reason != "stop":
            break
    traces = [
        _take_trace(llm, part, len(completion.token_ids))
        for part, completion in zip(script.parts, completions, strict=True)
        if part.trace
    ]
    trace = {name: torch.cat([t[name] for t in traces]) for name in traces[0]} if traces else None
    return Speech(vocoder.decode(codes), codes, reason, trace)


def _take_trace(llm: Any, utterance: Utterance, steps: int) -> dict[str, torch.Tensor]:
    """Fetches a trace, and drops the extra step that async scheduling may have run."""
    tensors = safetensors.torch.load(llm.collective_rpc("take_trace", args=(utterance.trace,))[0])
    rows = len(utterance.text_ids) + steps - 1
    return {
        name: tensor[: steps if name.endswith("logits") else rows]
        for name, tensor in tensors.items()
    }
