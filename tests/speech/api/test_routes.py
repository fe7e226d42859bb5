"""`vllm serve` on a small Talker, through the `openai` client."""

import base64
import io
import json
import runpy
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import numpy as np
import openai
import pytest
import safetensors.torch
import soundfile
import torch

from tests.support import HAS_GPU, ROOT, omni
from tests.support.requests import distance
from tests.support.server import serve
from tests.support.talker_engine import TALKER_ENGINE, TALKER_ENVIRONMENT

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("speech")]

LIMIT = 4200
FIXED = {"seed": 1, "max_frames": 14, "banned_codes": [omni.END]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = omni.write_checkpoint(tmp_path_factory.mktemp("omni"))
    args = TALKER_ENGINE | {"api_key": "none", "max_model_len": LIMIT}
    names = ["--served-model-name", str(folder), "tts-1"]
    with serve(str(folder), TALKER_ENVIRONMENT, names, **args) as server:
        yield server


def _create(server, text="Hello.", extra=FIXED, **fields):
    fields = {"voice": "alloy", "response_format": "pcm"} | fields
    speech = server.client.audio.speech.with_streaming_response
    return speech.create(model=server.model, input=text, extra_body=extra, **fields)


def _read(*args, **kwargs):
    with _create(*args, **kwargs) as response:
        return response.read()


def _post(server, path="audio/speech", key="none", **options):
    url, headers = f"{server.client.base_url}{path}", {"Authorization": f"Bearer {key}"}
    return httpx.post(url, headers=headers, **{"timeout": 120} | options)


def _samples(pcm):
    return torch.tensor(np.frombuffer(pcm, "<i2") / 32767)


def _packed(**tensors):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    return base64.b64encode(safetensors.torch.save(tensors)).decode()


def _context(rows=8, **changes):
    ids = torch.tensor(omni.turn(omni.USER, [omni.AUDIO] * (rows - 5)))
    return _packed(**{"token_ids": ids, "hidden_states": torch.randn(rows, 96)} | changes)


@pytest.mark.cpu
def test_the_examples_reply_to_an_image_sounds_as_in_transformers(server):
    ids, inputs = omni.image_prompt()
    spoken = omni.say("Yes.", ids, 8, **inputs)
    prompt = spoken.context["token_ids"][None]
    inputs |= {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    think = runpy.run_path(ROOT / "examples" / "spoken_reply.py")["think"]
    _, context = think(omni.oracle().thinker, inputs, layer=1, max_new_tokens=1)
    extra = {"temperature": 0, "max_frames": 8, "context": context}
    assert distance(_samples(_read(server, "Yes.", extra)), spoken.audio) < 1e-3  # 16 bits


def test_every_format_whole_and_streamed(server):
    pcm = _read(server)
    assert len(pcm) == 2 * (14 * 1920 - 555)
    assert _samples(pcm).std() > 0.01
    for name in ("wav", "flac", "mp3", "opus"):
        with _create(server, response_format=name) as whole:
            heard, rate = soundfile.read(io.BytesIO(whole.read()), dtype="int16")
            assert whole.headers["X-Finish-Reason"] == "length"
        assert (len(heard), rate) == (len(pcm) // 2, 24_000)
        assert name in ("mp3", "opus") or heard.tobytes() == pcm
    with _create(server, response_format="wav", stream_format="audio") as streamed:
        assert streamed.headers["Transfer-Encoding"] == "chunked"
        assert streamed.read()[44:] == pcm


def test_what_clients_of_openai_send(server):
    body = {"model": "tts-1", "input": "Hello.", "voice": "alloy", "speed": 0.5} | FIXED
    response = _post(server, json=body | {"response_format": "aac"})
    assert response.headers["Content-Type"] == "audio/aac"
    with av.open(io.BytesIO(response.content)) as file:
        padding = sum(frame.samples for frame in file.decode()) - 2 * (14 * 1920 - 555)
    assert 0 <= padding <= 2048
    assert len(_read(server, speed=3)) == 2 * (14 * 1920 - 555) // 3


def test_server_sent_events(server):
    with _create(server, stream_format="sse") as response:
        *deltas, done = (json.loads(line[6:]) for line in response.iter_lines() if line)
    assert [delta["type"] for delta in deltas] == ["speech.audio.delta"] * 3
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == _read(server)
    usage = {"input_tokens": 35, "output_tokens": 14, "total_tokens": 49}
    assert done == {"type": "speech.audio.done", "usage": usage, "finish_reason": "length"}


def test_voices(server):
    listing = server.client.get("/audio/voices", cast_to=object)
    names = {voice["id"]: voice["name"] for voice in listing["voices"]}
    assert names == {"aiden": "Aiden", "chelsie": "Chelsie", "ethan": "Ethan"}
    assert listing["default"] == "ethan"
    voices = ["nova", listing["aliases"]["nova"].upper(), {"id": "chelsie"}, "aiden"]
    greedy = FIXED | {"temperature": 0, "max_frames": 8}
    nova, *same, other = (_read(server, extra=greedy, voice=voice) for voice in voices)
    assert same == [nova, nova]
    assert other != nova


def test_streams_at_once(server):
    extras = [FIXED | {"max_frames": frames} for frames in range(3, 9)]
    with ThreadPoolExecutor(len(extras)) as pool:
        lengths = pool.map(lambda extra: len(_read(server, "A", extra)), extras)
    assert list(lengths) == [2 * (frames * 1920 - 555) for frames in range(3, 9)]


def test_an_end_code_at_the_first_step(server):
    extra = {"banned_codes": list(range(omni.CODEBOOK))}
    assert _read(server, extra=extra) == b""
    with _create(server, extra=extra, response_format="wav") as response:
        assert soundfile.info(io.BytesIO(response.read())).frames == 0
        assert response.headers["X-Finish-Reason"] == "stop"


def test_a_long_text_is_a_request_for_each_part(server):
    before = server.metric("prompt_tokens_total")
    text, silent = "A sentence. " * 50, {"banned_codes": list(range(omni.CODEBOOK))}
    assert _read(server, text, silent) == b""
    rows = len(omni.turn(omni.USER, "Read this aloud.")) + 9
    assert server.metric("prompt_tokens_total") - before == 3 * rows


def test_a_limit_that_the_client_did_not_set_is_an_error(server):
    positions = torch.tensor([0, LIMIT - 15]).expand(3, -1)  # leaves room for five frames
    context = _packed(rows=torch.randn(2, 128), positions=positions)
    body = {"input": "Hi", "response_format": "pcm", "context": context, "banned_codes": [omni.END]}
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
        _post(server, json=body)
    whole = _post(server, json=body | {"stream": False})
    assert whole.status_code == 400
    assert "room for only 5 frames" in whole.json()["error"]["message"]


def _tokens_once_idle(server):
    tokens = None
    while tokens != (tokens := server.metric("generation_tokens_total")):
        time.sleep(0.7)
    return tokens


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_client_that_disconnects_frees_its_request(server, is_streamed):
    before, endless = _tokens_once_idle(server), {"banned_codes": [omni.END]}
    if is_streamed:
        with _create(server, extra=endless) as response:
            next(response.iter_bytes())
    else:
        with pytest.raises(httpx.ReadTimeout):
            _post(server, json={"input": "Hi"} | endless, timeout=0.5)
    assert 0 < _tokens_once_idle(server) - before < (3000 if HAS_GPU else 100)
    assert server.metric("num_requests_running") == 0


def test_a_client_that_disconnects_while_sending_leaves_no_traceback(server):
    before, url = len(server.log()), server.client.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        head = "POST /v1/audio/speech HTTP/1.1", "Host: test", "Authorization: Bearer none"
        connection.sendall("\r\n".join([*head, "Content-Length: 99", "", "{"]).encode())
        _read(server, extra=FIXED | {"max_frames": 1})
    _read(server, extra=FIXED | {"max_frames": 1})
    assert "Traceback" not in server.log()[before:]


def test_bad_requests_are_refused_and_the_next_good_one_works(server):
    nan = torch.full((8, 96), torch.nan)
    for fields, message in [
        ({"input": ""}, "Give some text"),
        ({"input": " \n"}, "Give some text"),
        ({"input": None}, "input is missing"),
        ({"input": "a" * 4097}, "at most 4096 characters. Split"),
        ({"input": "\ud800"}, "input is"),
        ({"voice": "bob"}, "aiden, chelsie, ethan"),
        ({"voice": "\ud800"}, "voice is"),
        ({"user_turns": ["\ud800"]}, "user_turns is"),
        ({"user_turns": ["a" * 4000] * 2}, "--max-model-len"),
        ({"speed": 0.2}, "greater than or equal to 0.25"),
        ({"speed": 4.1}, "less than or equal to 4"),
        ({"instructions": "Whisper."}, "no instructions"),
        ({"response_format": "ogg"}, "'mp3', 'opus', 'aac', 'flac', 'wav' or 'pcm'"),
        ({"stream_format": "sse", "stream": False}, "sse is a stream"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": float("nan")}, "finite"),
        ({"seed": 1 << 63}, "seed is"),
        ({"max_frames": 0}, "max_frames is 0"),
        ({"banned_codes": [5000]}, "codes 0 to 63"),
        ({"banned_codes": [*range(omni.CODEBOOK), omni.END]}, "not all"),
        ({"context": "abcd"}, "not a safetensors file"),
        ({"context": [1]}, "holds no tensors"),
        ({"context": {"rows": [["a"]]}}, "not a tensor"),
        ({"context": _context(), "user_turns": []}, "Remove user_turns"),
        ({"context": _context(hidden_states=torch.ones(8, 95))}, "shape [8, 96]"),
        ({"context": _context(hidden_states=nan)}, "NaN"),
        ({"context": _context(rows=LIMIT + 1)}, f"[1 to {LIMIT}]"),
        ({"context": _context(rows=LIMIT - 2)}, "leaves none"),
        ({"context": _context(token_ids=torch.full((8,), 320))}, "from 0 to 319"),
        ({"context": _context(token_ids=torch.zeros(8))}, "no user turn"),
        ({"context": _context(mask=torch.ones(7))}, "shape [8]"),
        ({"context": _context(positions=-torch.ones(3, 8))}, "whole numbers"),
        ({"context": _packed(rows=torch.ones(0, 128))}, "shape [0, 128]"),
    ]:
        response = _post(server, content=json.dumps({"input": "Hi"} | fields))
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "BadRequestError"), error
        assert message in error["message"]
        assert len(error["message"]) < 400
    for body in (b"", b"[]", b"\xff", b"[" * 100_000, b" " * (129 << 20)):
        assert _post(server, content=body).status_code == 400
    other = _post(server, json={"input": "Hi", "model": "tts-1-hd"})
    assert (other.status_code, "--served-model-name" in other.text) == (404, True)
    wrapped = base64.encodebytes(base64.b64decode(_context())).decode()
    assert _read(server, "A", FIXED | {"max_frames": 2, "context": wrapped})


def test_text_routes_say_where_to_go(server):
    forged = {"vllm_xargs": {"vllm_loop_plugin_utterance": "x"}, "min_tokens": 3}
    for prompt, extra in [("Hi", {}), ([5, 6], forged), ([5], {"use_beam_search": True})]:
        with pytest.raises(openai.BadRequestError, match="/v1/audio/speech"):
            server.client.completions.create(model=server.model, prompt=prompt, extra_body=extra)
    assert _read(server, extra=FIXED | {"max_frames": 1})


def test_the_api_key_is_needed(server):
    assert _post(server, key="wrong", json={"input": "Hi"}).status_code == 401
    assert httpx.get(f"{server.client.base_url}audio/voices").status_code == 401
