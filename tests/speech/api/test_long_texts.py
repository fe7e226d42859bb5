"""Long texts and the length limit, with a reader in the place of the engine.

Random weights stop at random. The reader takes a fixed time for each token, as a trained model
roughly does, and puts the token in its frames, so that a test can tell what was said.
"""

import asyncio
import functools
import importlib
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner
from vllm.config import ModelConfig

import vllm_loop_plugin
from tests.support import omni
from vllm_loop_plugin.cli import app as cli
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT
from vllm_loop_plugin.speech.api.routes import SpeechRoutes
from vllm_loop_plugin.speech.api.sentences import split_text
from vllm_loop_plugin.speech.audio.vocoder import Vocoder
from vllm_loop_plugin.speech.utterance import Utterance, codebook_offsets

PACE = 3  # frames for each token
ENDLESS = {"banned_codes": [omni.END]}
STORY = " ".join(f"Dr. No says {number}.5, and then rests." for number in range(200))[:4096]


class Reader:
    """Stands in for an `LLM`, and for a server's engine."""

    def __init__(self, model_config):
        self.model_config, self.vllm_config = model_config, None
        self.llm_engine = self.renderer = self
        self.tokenizer, self.texts = omni.tokenizer(), []

    def generate(self, prompts, params, request_id=None, use_tqdm=None):
        if request_id is None:
            return list(map(self._read, prompts, params))

        async def outputs():
            yield self._read(prompts, params)

        return outputs()

    def _read(self, prompt, params):
        rows = len(prompt["prompt_token_ids"])
        assert rows + params.max_tokens <= self.model_config.max_model_len
        utterance = Utterance.of(params, rows)
        tokens = [utterance.text_ids[-1], *utterance.trailing_ids[:-2]]
        self.texts.append(self.tokenizer.decode(tokens))
        is_endless = omni.END in utterance.banned_codes
        has_ended = not is_endless and PACE * len(tokens) < params.max_tokens
        frames = np.zeros((PACE * len(tokens) + 1 if has_ended else params.max_tokens, 16), int)
        frames[:, 1] = np.resize(np.repeat(tokens, PACE), len(frames))
        frames[-1, 0] = omni.END if has_ended else 0
        ids = SimpleNamespace(token_ids=(frames + codebook_offsets(16)).ravel())
        reason = "stop" if has_ended else "length"
        completion = SimpleNamespace(logprobs=ids, finish_reason=reason)
        return SimpleNamespace(outputs=[completion])


class OneSampleEach(Vocoder):
    """A frame's one 16-bit sample is its token."""

    def __init__(self):
        pass

    def chunk(self, codes, start):
        return codes[start:, 1] / 32767


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    vllm_loop_plugin.register()
    folder = tmp_path_factory.mktemp("omni")
    omni.small_config().save_pretrained(folder)
    omni.tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def _config(folder, limit):
    return ModelConfig(str(folder), config_format=TALKER_CONFIG_FORMAT, max_model_len=limit)


@pytest.fixture
def reader(folder, request):
    with mock.patch.object(Vocoder, "load", return_value=OneSampleEach()):
        yield Reader(_config(folder, getattr(request, "param", None)))


def _post(reader, **fields):
    app, routes = FastAPI(), SpeechRoutes()
    routes.attach_router(app)
    app.state.openai_serving_models = None  # asked only about a request's `model`
    asyncio.run(routes.init_state(reader, app.state, None))
    return TestClient(app).post("/v1/audio/speech", json={"response_format": "pcm"} | fields)


def _said(samples):
    return omni.tokenizer().decode(samples[::PACE].tolist())


@pytest.mark.parametrize("reader", [None, 300], indirect=True)
@pytest.mark.parametrize("text", [STORY, "語" * 4096, "a" * 4096], ids=["prose", "CJK", "one word"])
def test_the_longest_input_is_said_to_its_end(reader, text):
    (speech,) = vllm_loop_plugin.speak(reader, text)
    assert speech.finish_reason == "stop"
    assert _said(speech.codes[:, 1]).replace(" ", "") == text.replace(" ", "")
    for is_streamed in (False, True):
        response = _post(reader, input=text, stream=is_streamed)
        assert np.array_equal(np.frombuffer(response.content, "<i2"), speech.codes[:, 1])


def test_long_text_is_split_at_sentences_and_short_text_is_not(reader):
    short = f" {STORY[:200]}\n"
    first, second = vllm_loop_plugin.speak(reader, [STORY, short])
    *parts, last = reader.texts
    assert " ".join(parts) == STORY
    assert all(part.endswith("rests.") and 200 < len(part) <= 256 for part in parts[:-1])
    assert _said(first.codes[:, 1]) == "".join(parts)
    assert _said(second.codes[:, 1]) == last == short


@pytest.mark.parametrize("frames", [10, 4096, 5000, PACE * 256 * 6, PACE * 256 * 6 + 1, 10**30])
def test_max_frames_limits_all_parts_together(reader, frames):
    text = "ab" * 2048  # in parts of 256 tokens
    expected = np.repeat(omni.encode(text), PACE)[:frames]
    reason = "length" if len(expected) == frames else "stop"
    (speech,) = vllm_loop_plugin.speak(reader, text, max_frames=frames)
    assert (speech.codes[:, 1].tolist(), speech.finish_reason) == (expected.tolist(), reason)
    response = _post(reader, input=text, max_frames=frames, stream=False)
    assert response.content == expected.astype("<i2").tobytes()
    assert response.headers["X-Finish-Reason"] == reason


@pytest.mark.parametrize(
    ("reader", "fields", "remedy"),
    [
        (None, ENDLESS, "another seed"),
        (None, ENDLESS | {"max_frames": 4097}, "another seed"),
        (40, {}, "--max-model-len"),
        (40, {"max_frames": 100}, "--max-model-len"),
    ],
    indirect=["reader"],
)
def test_a_cut_that_the_request_did_not_ask_for_is_an_error(reader, fields, remedy):
    fields = {"input": "Hello there."} | fields
    whole = _post(reader, **fields, stream=False)
    assert whole.status_code == 400
    assert remedy in whole.json()["error"]["message"]

    lines = _post(reader, **fields, stream_format="sse").text.split("\n\n")
    *deltas, last = (json.loads(line.removeprefix("data: ")) for line in lines if line)
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert last == {"type": "error"} | whole.json()

    with pytest.raises(ValueError, match=rf"texts\[1\]: .*cut off.*{remedy}") as raised:
        vllm_loop_plugin.speak(reader, ["A", fields, "B"])
    assert [speech.finish_reason for speech in raised.value.speeches] == ["stop", "length", "stop"]


@pytest.mark.parametrize("reader", [33], indirect=True)
@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_a_stream_that_is_cut_before_it_starts_gets_the_status(reader, stream_format):
    assert _post(reader, input="Hello.", stream_format=stream_format).status_code == 400


@pytest.mark.parametrize("reader", [40], indirect=True)
def test_the_command_fails_on_a_cut_and_keeps_the_old_file(reader, folder, tmp_path, monkeypatch):
    # Set here, so that the command's defaults do not outlast the test.
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    command = importlib.import_module("vllm_loop_plugin.cli.speak")
    monkeypatch.setattr(command, "_start_engine", lambda _: reader)
    output = tmp_path / "out.wav"
    output.write_bytes(b"old")
    result = CliRunner().invoke(cli, ["speak", str(folder), "Hello there.", "-o", str(output)])
    assert (result.exit_code, output.read_bytes()) == (1, b"old")
    assert "Error: The speech was cut off" in result.output


def test_speak_changes_the_speed_of_each_text(reader):
    texts = [STORY, {"input": STORY, "speed": 0.5}]
    fast, slow = vllm_loop_plugin.speak(reader, texts, speed=2)
    assert (len(fast.audio), len(slow.audio)) == (round(len(fast.codes) / 2), 2 * len(slow.codes))


@pytest.mark.parametrize(
    "parts",
    [
        ["It is late.", "Ask Dr. J. Lee, e.g. now"],
        ['She said "Go!"', "It costs 3.50, or more"],
        ["A heading\n\n", "A line\nwraps, twice"],
        ["- one item\n", "- two, or three items"],
        ["No full stop,", "but a comma in there"],
        ["nothing but words in a", "row"],
        ["今日は晴れです。", "明日は雨、そして風がとても強いでしょう"],
    ],
    ids=ascii,
)
def test_a_text_is_cut_at_the_best_pause(parts):
    text = ("" if parts[0].endswith(("\n", "。")) else " ").join(parts)
    assert split_text(text, range(len(text)), 25) == [part.strip() for part in parts]


@given(st.text('ab .,!"\n。語😀', max_size=200), st.integers(4, 40))
def test_parts_keep_all_text_and_their_limit(text, most):
    offsets = omni.tokenizer().backend_tokenizer.encode(text).offsets
    parts = split_text(text, [start for start, _ in offsets], most)
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(0 < len(omni.encode(part)) <= most for part in parts)
