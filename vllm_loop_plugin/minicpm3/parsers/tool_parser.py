"""`--tool-call-parser minicpm3`."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from typing_extensions import override
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    ExtractedToolCallInformation,
    ToolCall,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.chat_utils import make_tool_call_id
from vllm.tool_parsers import ToolParser

from vllm_loop_plugin.minicpm3.parsers.splitters import (
    CallSplitter,
    JsonCallSplitter,
    ThoughtSplitter,
    delta_message,
)


def _call_splitter(request: ChatCompletionRequest) -> CallSplitter | JsonCallSplitter | None:
    """Returns None if vLLM would discard this request's calls, so that they stay in the text."""
    choice = request.tool_choice
    if not request.tools or choice in (None, "none"):
        return None
    # Chat Completions nests the name one level deeper than Responses.
    name = getattr(getattr(choice, "function", choice), "name", None)
    return JsonCallSplitter(name) if name or choice == "required" else CallSplitter()


class MiniCPM3ToolParser(ToolParser):
    # Makes vLLM call `finish_streaming`, and use this parser even when `tool_choice` is "none".
    engine_based_streaming = True
    # vLLM's parser for forced calls drops a truncated one, and 0.32's needs the accumulated text.
    supports_required_and_named = False
    # vLLM sets this when there is no reasoning parser. A non-streaming reply then has no way to
    # return the thought, so a stream drops it too.
    skip_reasoning_parsing = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._calls: CallSplitter | JsonCallSplitter | None = None
        self._indices = itertools.count()

    @cached_property
    def _thought(self) -> ThoughtSplitter:
        """Made at first use, since vLLM sets `skip_reasoning_parsing` after `__init__`."""
        return ThoughtSplitter(drops_thought=self.skip_reasoning_parsing)

    @override
    def adjust_request(self, request: ChatCompletionRequest) -> ChatCompletionRequest:
        """Keeps the JSON grammar for forced calls, which `supports_required_and_named` disables."""
        return ToolParser(self.model_tokenizer).adjust_request(request)

    @override
    def extract_tool_calls(
        self, model_output: str, request: ChatCompletionRequest
    ) -> ExtractedToolCallInformation:
        if self.skip_reasoning_parsing:  # otherwise the reasoning parser removed the thought
            _, model_output = ThoughtSplitter(drops_thought=True).feed(model_output, final=True)
        splitter = _call_splitter(request)
        content, calls = splitter.feed(model_output, final=True) if splitter else (model_output, [])
        return ExtractedToolCallInformation(
            tools_called=bool(calls),
            tool_calls=[ToolCall(function=call) for call in calls],
            content=(content or None) if calls else content,
        )

    @override
    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: ChatCompletionRequest,
    ) -> DeltaMessage | None:
        self._calls = self._calls or _call_splitter(request)
        return self._feed(delta_text, final=False)

    def finish_streaming(self) -> DeltaMessage | None:
        return self._feed("", final=True)

    def _feed(self, delta: str, final: bool) -> DeltaMessage | None:
        thought, rest = self._thought.feed(delta, final)
        content, calls = self._calls.feed(rest, final) if self._calls else (rest, [])
        tool_calls = [
            DeltaToolCall(
                id=make_tool_call_id(),
                type="function",
                index=next(self._indices),
                function=DeltaFunctionCall(name=call.name, arguments=call.arguments),
            )
            for call in calls
        ]
        return delta_message(thought, content, tool_calls)
