"""PyAV, which is optional: only compressed formats and `speed` need it."""

from types import ModuleType
from typing import Any

import numpy as np

from vllm_loop_plugin.speech.api.request import BadRequest

SAMPLE_RATE = 24_000


def require_av(field: str, value: object) -> ModuleType:
    """Imports `av`, or raises a `BadRequest` that names the request field that needs it."""
    try:
        import av
    except ImportError:
        raise BadRequest(
            f"{field} is {value!r}, which needs PyAV. Run `pip install av`, or ask for wav or pcm "
            "at speed 1.",
            field,
        ) from None
    return av


def audio_frame(samples: np.ndarray, samples_before: int) -> Any:
    """Wraps mono samples, 16-bit or FP32, in a PyAV frame."""
    import av

    sample_format = "s16" if samples.dtype == np.int16 else "flt"
    frame = av.AudioFrame.from_ndarray(samples[None], format=sample_format, layout="mono")
    frame.sample_rate, frame.pts = SAMPLE_RATE, samples_before
    return frame
