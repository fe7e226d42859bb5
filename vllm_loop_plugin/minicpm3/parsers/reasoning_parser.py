"""`--reasoning-parser minicpm3`: returns the thought, which the tool parser alone would drop."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import override
from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.reasoning import ReasoningParser

from vllm_loop_plugin.minicpm3.parsers.splitters import ThoughtSplitter, delta_message


class MiniCPM3ReasoningParser(ReasoningParser):
    engine_based_streaming = True
    # When streaming, the tool parser splits off the thought. With no tool parser, this flag makes
    # vLLM send the whole stream here. vLLM 0.32 ignores it, and leaves the stream unparsed.
    opens_reasoning_in_content = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._thought = ThoughtSplitter()

    @override
    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """Always true: structured output waits for this, and a reply may have no thought to end."""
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
