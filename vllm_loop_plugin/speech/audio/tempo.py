"""`speed`: makes audio faster or slower at the same pitch, with FFmpeg's `atempo` filter."""

import contextlib
from fractions import Fraction

import numpy as np

from vllm_loop_plugin.speech.audio.pyav import SAMPLE_RATE, audio_frame, require_av

# Samples per push. A filter buffers as much as its last input, so small pushes keep latency low.
_STEP = 960


class Tempo:
    """Changes the speed of one recording, fed whole or in pieces. Speed 1 changes nothing."""

    def __init__(self, speed: float) -> None:
        self._speed, self._graph = speed, None
        self._samples_in = self._samples_out = 0
        if speed == 1:
            return
        graph = self._graph = require_av("speed", speed).filter.Graph()
        graph.threads = 1  # by default, each graph starts a thread for every core
        source = graph.add_abuffer(
            sample_rate=SAMPLE_RATE, format="flt", layout="mono", time_base=Fraction(1, SAMPLE_RATE)
        )
        # `atempo` rejects factors below 0.5 and skips samples above 2, so chain two for those.
        factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        filters = [graph.add("atempo", str(factor)) for factor in factors]
        graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()

    def feed(self, samples: np.ndarray, final: bool) -> np.ndarray:
        """The next samples at the new speed. Some are held back until `final`."""
        if self._graph is None:
            return samples
        samples_before = self._samples_in
        self._samples_in += len(samples)
        if final:  # Silence pushes out the filters' last samples, which their own flush would drop.
            samples = np.concatenate([samples, np.zeros(SAMPLE_RATE // 2)])
        for start in range(0, len(samples), _STEP):
            step = samples[start : start + _STEP].astype(np.float32)
            self._graph.push(audio_frame(step, samples_before + start))
        pieces = [np.zeros(0, np.float32)]
        with contextlib.suppress(BlockingIOError):  # the graph has nothing more for now
            while True:
                pieces.append(self._graph.pull().to_ndarray()[0])
        due = round(self._samples_in / self._speed) - self._samples_out
        changed = np.concatenate(pieces)[:due]
        self._samples_out += len(changed)
        return changed
