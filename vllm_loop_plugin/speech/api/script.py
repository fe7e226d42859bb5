"""A speech request as a list of engine requests, and the check that none was cut off."""

from dataclasses import dataclass

from vllm_loop_plugin.speech.api.request import BadRequest
from vllm_loop_plugin.speech.config import MAX_FRAMES
from vllm_loop_plugin.speech.utterance import Utterance


class CutOff(BadRequest):
    """Speech reached a length limit that its request did not set."""


@dataclass(frozen=True)
class Script:
    parts: list[Utterance]  # each is a request to the engine; their frames are joined in order
    max_part_frames: int  # the most frames that the engine can generate for one part
    max_frames: int | None  # the request's own limit, for all parts together

    def frames_allowed(self, frames_before: int) -> int:
        """The frame limit of the next part, after earlier parts have made `frames_before`."""
        if self.max_frames is None:
            return self.max_part_frames
        return min(self.max_part_frames, self.max_frames - frames_before)

    def check_end(self, frames: int, finish_reason: str | None) -> None:
        """Raises unless the speech is whole, or ends at the request's own `max_frames`."""
        if finish_reason not in ("stop", "length"):
            raise RuntimeError(f"The engine ended the speech early ({finish_reason}). Try again.")
        if finish_reason == "stop" or frames == self.max_frames:
            return
        if self.max_part_frames < MAX_FRAMES:
            cause = f"--max-model-len leaves room for only {self.max_part_frames} frames"
            remedy = "Raise it, or shorten the prompt (user_turns or context)"
        else:
            cause = f"the model had not stopped after {MAX_FRAMES} frames, which is its limit"
            remedy = "Try another seed, or other sampling settings"
        raise CutOff(f"The speech was cut off: {cause}. {remedy}.", "input")
