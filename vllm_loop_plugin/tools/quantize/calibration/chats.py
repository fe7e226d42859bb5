"""Calibration chats: from OpenAI's and ShareGPT's messages to what a chat template takes."""

import contextlib
import json
from typing import Any, NamedTuple

from vllm_loop_plugin.base.validation import brief

ROLES = ("system", "user", "assistant", "tool")
MESSAGE_PARTS = ("reasoning_content", "content", "tool_calls")  # in the order of a reply
_OTHER_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "bot", "model", "ai"), "assistant")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


Document = str | Chat


def is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(message, dict) and ("role" in message or "from" in message) for message in value
    )


def read_message(given: dict[str, Any]) -> dict[str, Any]:
    if not {"content", "value", "tool_calls"} & set(given):
        raise ValueError(f"the message {brief(given)} has no content")
    # A table gives every message every key, with None where it had none.
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("from", message.get("role"))).strip().lower()
    content = message.pop("value", message.get("content", ""))
    if isinstance(content, list):  # parts, of which only text and thoughts are used
        parts = [part for part in content if isinstance(part, dict)]
        if thinking := "".join(str(part.get("thinking") or "") for part in parts):
            message.setdefault(_THOUGHTS[0], thinking)
        content = "".join(str(p.get("text") or "" if isinstance(p, dict) else p) for p in content)
    message |= {"role": _OTHER_ROLES.get(role, role), "content": str(content)}
    if thought := next(filter(None, map(message.get, _THOUGHTS)), None):
        message |= dict.fromkeys(_THOUGHTS, thought)
    if isinstance(calls := message.pop("tool_calls", None), list) and calls:
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's format has them as a string of JSON, and templates take an object."""
    with contextlib.suppress(TypeError, KeyError, ValueError):
        function = call["function"]
        return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    return call
