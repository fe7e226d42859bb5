import sys

import numpy as np
import pytest

from vllm_loop_plugin.speech.audio.pyav import SAMPLE_RATE
from vllm_loop_plugin.speech.audio.tempo import Tempo

NOTES = (220, 330, 440)  # a second of each
TIME = np.arange(SAMPLE_RATE) / SAMPLE_RATE
TUNE = np.concatenate([0.4 * np.sin(2 * np.pi * note * TIME) for note in NOTES]).astype(np.float32)


def _pitch(samples):
    return np.abs(np.fft.rfft(samples, SAMPLE_RATE * 4)).argmax() / 4


@pytest.mark.parametrize("speed", [0.25, 0.49, 0.5, 0.9, 1.25, 2, 2.01, 4])
def test_the_length_changes_and_the_pitch_does_not(speed):
    whole = Tempo(speed).feed(TUNE, final=True)
    assert len(whole) == round(len(TUNE) / speed)
    thirds = np.array_split(whole, 3)
    assert [_pitch(third) for third in thirds] == pytest.approx(NOTES, abs=2)
    assert [third.std() for third in thirds] == pytest.approx([TUNE.std()] * 3, rel=0.05)

    tempo = Tempo(speed)
    pieces = [tempo.feed(piece, final=False) for piece in np.split(TUNE, [7125, 7125, 22485])]
    assert len(pieces[0]) > 0
    assert np.array_equal(np.concatenate([*pieces, tempo.feed(np.zeros(0), final=True)]), whole)


@pytest.mark.parametrize("speed", [0.25, 4])
@pytest.mark.parametrize("length", [0, 1365])
def test_one_frame_or_none(speed, length):
    assert len(Tempo(speed).feed(TUNE[:length], final=True)) == round(length / speed)


def test_speed_1_changes_nothing_and_needs_no_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert Tempo(1).feed(TUNE, final=True) is TUNE
    with pytest.raises(ValueError, match="pip install av"):
        Tempo(2)
