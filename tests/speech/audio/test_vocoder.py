import gc
import io
import sys

import av
import numpy as np
import pytest
import soundfile
import torch
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeCode2Wav

from tests.support import DEVICE, HAS_GPU, omni
from tests.support.requests import BF16_LIMIT, distance
from vllm_loop_plugin.speech.audio.formats import Encoder
from vllm_loop_plugin.speech.audio.pyav import SAMPLE_RATE
from vllm_loop_plugin.speech.audio.vocoder import Vocoder


@pytest.fixture
def code2wav():
    return omni.redraw(Qwen3OmniMoeCode2Wav(omni.small_config().code2wav_config)).eval()


@torch.no_grad()
def _at_once(code2wav, frames):
    codes = torch.randint(omni.CODEBOOK, (frames, 16))
    return codes.numpy(), code2wav(codes.T[None]).view(-1)


@pytest.mark.parametrize("frames", [1, 4, 5, 60, 130])
def test_chunks_join_to_what_one_pass_gives(code2wav, frames):
    codes, expected = _at_once(code2wav, frames)
    audio = torch.tensor(Vocoder(code2wav).decode(codes))
    assert len(audio) == 1920 * frames - 555
    assert expected.std() > 0.01
    torch.testing.assert_close(audio, expected, rtol=0, atol=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("frames", [3, 60, 200])
def test_in_graphs_and_bf16_there_is_no_click(code2wav, frames):
    codes, expected = _at_once(code2wav, frames)
    vocoder = Vocoder(code2wav.to(DEVICE, torch.bfloat16), uses_graphs=True, uses_kernels=True)
    audio = torch.tensor(vocoder.decode(codes))
    assert distance(audio, expected) < BF16_LIMIT
    assert (audio - expected).abs().max() < 0.2 * expected.std()


@pytest.mark.skipif(HAS_GPU, reason="the kernel's tiles are for 16 bits")
def test_the_fused_decoder_equals_transformers(code2wav):
    codes, expected = _at_once(code2wav, 1)
    audio = Vocoder(code2wav, uses_kernels=True).decode(codes)
    assert distance(torch.tensor(audio), expected) < 1e-5


@pytest.mark.parametrize("code", [-1, omni.CODEBOOK])
def test_a_code_out_of_range_is_not_played_as_another(code2wav, code):
    with pytest.raises(RuntimeError, match="a code that Code2Wav lacks"):
        Vocoder(code2wav).decode(np.full((1, 16), code))


def test_nan_is_not_played_as_silence(code2wav):
    code2wav.code_embedding.weight.data[0] = torch.nan
    with pytest.raises(RuntimeError, match="is NaN"):
        Vocoder(code2wav).decode(np.zeros((1, 16), int))


def _encode(name, pieces, is_streamed):
    encoder, sent = Encoder(name, is_streamed), []
    for piece in pieces:
        encoder.write(piece)
        if is_streamed:
            sent.append(encoder.take())
    encoder.close()
    return [*sent, encoder.take()]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "opus"])
def test_files_hold_the_audio(name, is_streamed):
    time = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    audio = 0.4 * np.sin(2 * np.pi * (200 + 100 * time) * time)
    sent = _encode(name, np.array_split(audio, 7), is_streamed)
    assert len(sent[-1]) < sum(map(len, sent)) / 2 or not is_streamed
    with soundfile.SoundFile(io.BytesIO(b"".join(sent))) as file:
        assert (file.samplerate, file.channels) == (SAMPLE_RATE, 1)
        # libsndfile cannot read a FLAC stream of unknown length to its very end.
        heard = file.read(len(audio) - 1 if name == "flac" and is_streamed else -1)
    # An MP3 stream cannot say how much silence its encoder put first. Newer versions of FFmpeg
    # leave 529 samples at the end of a whole file too.
    padding = len(heard) - len(audio)
    assert -1 <= padding <= (0 if name != "mp3" else 2400 if is_streamed else 529)
    delays = range(padding + 2)
    errors = [np.std(heard[delay:][: len(audio) - 1] - audio[:-1]) for delay in delays]
    assert min(errors) < (2e-5 if name in ("wav", "flac") else 0.02)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_aac_holds_the_audio(is_streamed):
    """libsndfile, which reads the other formats, has no AAC."""
    audio = 0.4 * np.sin(np.arange(SAMPLE_RATE) / 20)
    sent = _encode("aac", np.array_split(audio, 3), is_streamed)
    assert all(sent)
    with av.open(io.BytesIO(b"".join(sent))) as file:
        assert (file.format.name, file.streams.audio[0].rate) == ("aac", SAMPLE_RATE)
        (heard,) = np.concatenate([frame.to_ndarray() for frame in file.decode()], 1)
    assert np.std(heard[1024:][: len(audio)] - audio) < 0.02  # after one block of silence


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("name", ["flac", "mp3", "opus", "aac"])
def test_an_encoder_that_is_dropped_midway_goes_quietly(name, is_streamed, monkeypatch):
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    cycle = [Encoder(name, is_streamed)]  # as a cancelled stream's traceback makes one
    cycle.append(cycle)
    cycle[0].write(np.zeros(5000))
    del cycle
    gc.collect()
    assert not errors


def test_without_pyav_there_is_still_wav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match="pip install av"):
        Encoder("mp3")
    assert _encode("wav", [], is_streamed=False)[0].startswith(b"RIFF")


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "opus"])
def test_no_audio_is_still_a_file(name):
    (content,) = _encode(name, [], is_streamed=False)
    heard, _ = soundfile.read(io.BytesIO(content))
    assert np.abs(heard).sum() < 1e-3
