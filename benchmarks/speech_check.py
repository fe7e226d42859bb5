"""The speech benchmark's check: logits and audio, given the codes that transformers speaks in FP32.

Rounding changes which of 128 random experts are chosen, so transformers' own BF16 is shown too.
"""

import functools
from typing import Any

import torch

from tests.support import omni
from tests.support.requests import BF16_LIMIT, distance
from tests.support.talker_engine import on_talker


def our_distances(folder: str, text: str, spoken: omni.Spoken) -> dict[str, float]:
    """Asks a second engine with the same kernels, since the route returns no logits."""
    work = functools.partial(_speak_given, text, spoken.codes.tolist())
    speech = on_talker(folder, work, enforce_eager=True)
    return _distances(speech.trace | {"audio": torch.tensor(speech.audio)}, spoken)


@torch.no_grad()
def their_distances(model: Any, text: str, spoken: omni.Spoken) -> dict[str, float]:
    """Of transformers' logits, in the model's dtype."""
    talker, predictor, codes = model.talker, model.talker.code_predictor, spoken.codes
    rows = torch.cat([spoken.rows.to(model.dtype), omni.fed_back(codes[:-1], text, model)])
    hidden = talker.model(inputs_embeds=rows[None]).last_hidden_state[0, -len(codes) :]
    tables = [talker.model.codec_embedding, *predictor.model.codec_embedding[:-1]]
    inputs = torch.stack([hidden, *(table(codes[:, n]) for n, table in enumerate(tables))], 1)
    outputs = predictor.model(inputs_embeds=inputs).last_hidden_state
    others = [head(outputs[:, n]) for n, head in enumerate(predictor.lm_head, 1)]
    logits = {"first_logits": talker.codec_head(hidden), "other_logits": torch.stack(others, 1)}
    return _distances(logits, spoken)


def matches(ours: dict[str, float], theirs: dict[str, float]) -> bool:
    """The limit follows transformers' own rounding, but only so far."""
    return all(
        error < min(max(BF16_LIMIT, 1.5 * theirs.get(name, 0)), 3 * BF16_LIMIT)
        for name, error in ours.items()
    )


def _distances(tensors: dict[str, torch.Tensor], spoken: omni.Spoken) -> dict[str, float]:
    return {name: distance(t.cpu(), getattr(spoken, name).cpu()) for name, t in tensors.items()}


def _speak_given(text: str, codes: list[list[int]], llm: Any) -> Any:
    from vllm_loop_plugin.speech.api import offline

    prompter, _ = offline.front_end_of(llm)
    script = prompter.script(offline.SpeechRequest(input=text, max_frames=len(codes)))
    script.parts[0].forced_frames = codes
    return offline.speak_scripts(llm, [script], trace=True)[0]
