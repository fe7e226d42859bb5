"""`--reasoning-parser minicpm3`: returns the thought that the tool parser alone leaves out."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import override
from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.reasoning import ReasoningParser

from vllm_loop_plugin.minicpm3.parsers.deltas import delta_message
from vllm_loop_plugin.minicpm3.parsers.splitters import ThoughtSplitter


class MiniCPM3ReasoningParser(ReasoningParser):
    engine_based_streaming = True
    # A stream's thought is split off by the tool parser. Without one, this brings the stream
    # here; vLLM 0.32 does not know the flag and passes the stream on as it is.
    opens_reasoning_in_content = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._thought = ThoughtSplitter()

    @override
    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """A grammar waits for this. The thought is optional, so it could wait for ever."""
        return True

    @override
    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        return input_ids

    @override
    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        thought, rest = ThoughtSplitter().feed(model_output, final=True)
        return thought or None, rest

    @override
    def extract_reasoning_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
    ) -> DeltaMessage | None:
        return delta_message(*self._thought.feed(delta_text, final=False))

    def finish_streaming(self) -> DeltaMessage | None:
        return delta_message(*self._thought.feed("", final=True))
