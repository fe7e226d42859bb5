"""`SpeechStreams` on vLLM's own outputs, from an engine that is faster than Code2Wav."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import ModelConfig
from vllm.logprobs import FlatLogprobs
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.engine.output_processor import RequestOutputCollector

import vllm_loop_plugin
from tests.support import omni
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT
from vllm_loop_plugin.speech.api.request import SpeechRequest
from vllm_loop_plugin.speech.api.streams import SpeechStreams
from vllm_loop_plugin.speech.audio.vocoder import Vocoder
from vllm_loop_plugin.speech.utterance import codebook_offsets


def _output(frame, finish_reason):
    ids, logprobs = (frame + codebook_offsets(16)).tolist(), FlatLogprobs()
    logprobs.append_fast(ids, [0.0] * 16, range(16), [None] * 16)
    completion = CompletionOutput(0, "", ids[:1], 0.0, logprobs, finish_reason=finish_reason)
    return RequestOutput("id", None, [], None, [completion], finish_reason is not None)


def _stream(folder, codes, frames_at_once, finish_reason):
    async def generate(prompt, params, request_id):
        collector = RequestOutputCollector(params.output_kind, request_id)
        for count, frame in enumerate(codes, 1):
            collector.put(_output(frame, finish_reason if count == len(codes) else None))
            if count % frames_at_once == 0 or count == len(codes):
                yield collector.get_nowait()

    async def collect(chunks):
        return [chunk async for chunk in chunks]

    vllm_loop_plugin.register()
    omni.small_config().save_pretrained(folder)
    omni.tokenizer().save_pretrained(folder)
    engine = SimpleNamespace(
        model_config=ModelConfig(str(folder), config_format=TALKER_CONFIG_FORMAT),
        renderer=SimpleNamespace(tokenizer=omni.tokenizer()),
        vllm_config=None,
        generate=generate,
    )
    with mock.patch.object(Vocoder, "load", return_value=Vocoder(omni.oracle().code2wav)):
        streams = SpeechStreams(engine)
    script = streams.prompter.script(SpeechRequest(input="Hi"))
    chunks = asyncio.run(collect(streams.chunks(script)))
    script.check_end(*chunks[-1][1:])
    return chunks


@pytest.mark.parametrize("frames_at_once", [1, 7, 61])
def test_sixty_frames_sound_as_if_decoded_at_once_however_they_arrive(tmp_path, frames_at_once):
    codes = torch.randint(omni.CODEBOOK, (61, 16))  # most frames have some code twice
    codes[-1, 0] = omni.END
    chunks = _stream(tmp_path, codes.numpy(), frames_at_once, "stop")
    assert [chunk[1:] for chunk in chunks] == [*((n, None) for n in (4, 12, 28, 60)), (60, "stop")]
    audio = torch.tensor(np.concatenate([chunk.samples for chunk in chunks])).float()
    with torch.no_grad():
        expected = omni.oracle().code2wav(codes[:-1].T[None]).view(-1)
    torch.testing.assert_close(audio, expected, rtol=0, atol=2e-6)


def test_an_abort_does_not_pass_for_the_end_of_speech(tmp_path):
    with pytest.raises(RuntimeError, match=r"ended the speech early \(abort\)"):
        _stream(tmp_path, np.zeros((2, 16), int), 1, "abort")
