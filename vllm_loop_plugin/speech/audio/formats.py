"""Encodes samples as an audio file, all at once or incrementally."""

import io
import struct
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from vllm_loop_plugin.speech.audio.pyav import SAMPLE_RATE, audio_frame, require_av

MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}


class _Compression(NamedTuple):
    """A compressed format, in FFmpeg's names."""

    container: str
    container_options: dict[str, str]
    codec: str
    bit_rate: int


_COMPRESSED = {
    # A streamed file has no length in its header. A constant bit rate lets players infer it.
    "mp3": _Compression("mp3", {"id3v2_version": "0"}, "libmp3lame", 80_000),
    # Ogg holds audio back until a page is full. The duration is in microseconds.
    "opus": _Compression("ogg", {"page_duration": "100000"}, "libopus", 40_000),
    "aac": _Compression("adts", {}, "aac", 64_000),
    "flac": _Compression("flac", {"metadata_header_padding": "0"}, "flac", 0),
}
_UNKNOWN_SIZE = 0xFFFFFFFF


def _wav_header(data_bytes: int) -> bytes:
    """The header for 16-bit mono PCM."""
    layout = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", data_bytes)
    return b"RIFF" + struct.pack("<I", min(len(body) + data_bytes, _UNKNOWN_SIZE)) + body


class Encoder:
    """Call `write` for each piece and then `close`. `take` returns the bytes since its last call.

    `close` seeks back to write the length into the header. Set `is_streamed` to call `take`
    before `close`.
    """

    def __init__(self, name: str, is_streamed: bool = False) -> None:
        self._name, self._buffer, self._taken = name, io.BytesIO(), 0
        self._file, self._samples = None, 0
        if name == "wav":
            self._buffer.write(_wav_header(_UNKNOWN_SIZE))
        elif name in _COMPRESSED:
            av, compression = require_av("response_format", name), _COMPRESSED[name]
            # Given a target that cannot seek, FFmpeg writes a header that needs no later update.
            target = SimpleNamespace(write=self._buffer.write) if is_streamed else self._buffer
            options = compression.container_options | {"flush_packets": "1"}
            self._file = av.open(target, "w", compression.container, container_options=options)
            self._track = self._file.add_stream(
                compression.codec, SAMPLE_RATE, layout="mono", bit_rate=compression.bit_rate
            )
            # Close the container first: the garbage collector could close its buffer before it.
            weakref.finalize(self, self._file.close)

    def write(self, samples: np.ndarray) -> None:
        pcm = np.rint(samples.clip(-1, 1) * 32767).astype("<i2")
        if self._file is None:
            self._buffer.write(pcm.tobytes())
        elif len(samples):
            self._file.mux(self._track.encode(audio_frame(pcm, self._samples)))
        self._samples += len(samples)

    def close(self) -> None:
        if self._file is not None:
            if not self._samples:  # FFmpeg writes no header for empty audio
                self.write(np.zeros(SAMPLE_RATE // 10))
            self._file.mux(self._track.encode(None))  # flushes the codec
            self._file.close()
        elif self._name == "wav":
            self._buffer.seek(0)
            self._buffer.write(_wav_header(2 * self._samples))

    def take(self) -> bytes:
        with self._buffer.getbuffer() as written:
            fresh, self._taken = bytes(written[self._taken :]), len(written)
        return fresh
