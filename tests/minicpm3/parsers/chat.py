"""vLLM's chat serving, with a script of deltas in the place of the engine."""

import asyncio
import functools
import inspect
import json
from dataclasses import dataclass, field
from unittest.mock import MagicMock

from vllm.entrypoints.generate.base.protocol import RequestResponseMetadata
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.outputs import CompletionOutput, RequestOutput

from vllm_loop_plugin.minicpm3.parsers import register_parsers

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("f", "g")
]
NAMED = {"type": "function", "function": {"name": "f"}}


@dataclass
class Reply:
    content: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""
    finish: str = "stop"


def make_request(**fields):
    fields = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, **fields}
    return ChatCompletionRequest(**fields)


class Chat:
    def __init__(self, tool_parser="minicpm3", reasoning_parser=""):
        register_parsers()
        template = {"chat_template": None, "chat_template_content_format": "auto"}
        takes_template = "chat_template" in inspect.signature(OpenAIServingChat).parameters
        self.serving = OpenAIServingChat(
            MagicMock(),
            MagicMock(),
            "assistant",
            online_renderer=MagicMock(),
            request_logger=None,
            enable_auto_tools=bool(tool_parser),
            tool_parser=tool_parser,
            reasoning_parser=reasoning_parser,
            **(template if takes_template else {}),  # vLLM 0.32 does, and 0.36 does not
        )
        self.serving.system_fingerprint = None

    def parser(self, request):
        return self.serving._make_parser(request, object(), {})

    def whole(self, text, finish="stop", **fields):
        request = make_request(**fields)
        generate = self._bind(self.serving.chat_completion_full_generator, request, [text], finish)
        response = asyncio.run(generate(parser=self.parser(request)))
        return _assemble(json.loads(response.model_dump_json())["choices"], "message")

    def chunks(self, deltas, finish="stop", **fields):
        request = make_request(stream=True, **fields)
        generate = self._bind(
            self.serving.chat_completion_stream_generator, request, deltas, finish
        )

        async def collect():
            return [event.removeprefix("data: ") async for event in generate()]

        *events, done = asyncio.run(collect())
        assert done.strip() == "[DONE]"
        return [json.loads(event)["choices"][0] for event in events]

    def streamed(self, deltas, finish="stop", **fields):
        chunks = self.chunks(deltas, finish, **fields)
        calls = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", [])]
        assert [call["index"] for call in calls] == list(range(len(calls)))
        return _assemble(chunks, "delta")

    def reply(self, text, finish="stop", **fields):
        """What comes back whole, once it is seen to come back streamed too."""
        whole = self.whole(text, finish, **fields)
        for deltas in ([text], [*text, ""]):
            assert self.streamed(deltas, finish, **fields) == whole
        return whole

    @staticmethod
    def _bind(generator, request, deltas, finish):
        async def outputs():
            for left, delta in zip(reversed(range(len(deltas))), deltas, strict=True):
                output = CompletionOutput(0, delta, [1], None, None)
                output.finish_reason = None if left else finish
                yield RequestOutput("id", "", [1], None, [output], finished=not left)

        metadata = RequestResponseMetadata(request_id="id")
        return functools.partial(generator, request, outputs(), "id", "m", [], object(), metadata)


def _assemble(choices, key):
    messages = [choice[key] for choice in choices]
    calls = [call for message in messages for call in message.get("tool_calls") or []]
    assert len({call["id"] for call in calls if call["type"] == "function"}) == len(calls)
    return Reply(
        content="".join(message.get("content") or "" for message in messages),
        calls=[(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls],
        reasoning="".join(message.get("reasoning") or "" for message in messages),
        finish=choices[-1]["finish_reason"],
    )
