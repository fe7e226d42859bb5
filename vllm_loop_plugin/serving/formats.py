"""Samples to the bytes of an audio file, at once or piece by piece."""

import io
import struct
import weakref
from typing import Any

import numpy as np

SAMPLE_RATE = 24_000
MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
_COMPRESSED: dict[str, dict[str, Any]] = {
    # A stream cannot go back to write its length, and only a constant rate lets players infer it.
    "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "flac": {"format": "FLAC", "subtype": "PCM_16"},
}
_UNKNOWN_SIZE = 0xFFFFFFFF


def _wav_header(data_bytes: int) -> bytes:
    """16-bit mono."""
    layout = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", data_bytes)
    return b"RIFF" + struct.pack("<I", min(len(body) + data_bytes, _UNKNOWN_SIZE)) + body


class Encoder:
    """Call `write` for each piece and then `close`. `take` returns the bytes since its last call.

    Closing completes the header, so only bytes taken after that say how long the audio is.
    """

    def __init__(self, name: str) -> None:
        self._name, self._buffer, self._taken = name, io.BytesIO(), 0
        self._file = None
        if name == "wav":
            self._buffer.write(_wav_header(_UNKNOWN_SIZE))
        elif name in _COMPRESSED:
            try:
                import soundfile
            except (ImportError, OSError):
                raise ValueError(
                    f"Writing {name} needs soundfile. Run `pip install soundfile`, or ask for wav "
                    "or pcm."
                ) from None
            self._file = soundfile.SoundFile(self._buffer, "w", SAMPLE_RATE, 1, **_COMPRESSED[name])
            # Left to the garbage collector, the file could flush into a buffer that it has closed.
            weakref.finalize(self, self._file.close)

    def write(self, samples: np.ndarray) -> None:
        whole_numbers = np.rint(np.nan_to_num(samples) * 32767).astype("<i2")
        if self._file is None:
            self._buffer.write(whole_numbers.tobytes())
        else:
            self._file.write(whole_numbers)

    def close(self) -> None:
        if self._file is not None:
            if not self._file.frames:  # or there would be no header
                self.write(np.zeros(SAMPLE_RATE // 10))
            self._file.close()
        elif self._name == "wav":
            data_bytes = self._buffer.tell() - len(_wav_header(0))
            self._buffer.seek(0)
            self._buffer.write(_wav_header(data_bytes))

    def take(self) -> bytes:
        with self._buffer.getbuffer() as written:
            fresh, self._taken = bytes(written[self._taken :]), len(written)
        return fresh
