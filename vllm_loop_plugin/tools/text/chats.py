"""Converts OpenAI and ShareGPT messages to the form that chat templates take, and renders them."""

import contextlib
import json
from typing import Any, NamedTuple

from vllm_loop_plugin.base.validation import short_repr

ROLES = ("system", "user", "assistant", "tool")
MESSAGE_PARTS = ("reasoning_content", "content", "tool_calls")  # in the order of a reply
_OTHER_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "bot", "model", "ai"), "assistant")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # varies by template


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    examples: int = 0  # how many leading messages are few-shot examples in the prompt


Document = str | Chat


def is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(message, dict) and ("role" in message or "from" in message) for message in value
    )


def read_message(given: dict[str, Any]) -> dict[str, Any]:
    if not {"content", "value", "tool_calls"} & set(given):
        raise ValueError(f"the message {short_repr(given)} has no content")
    # Arrow tables give every message every key, and fill the missing ones with None.
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("from", message.get("role"))).strip().lower()
    content = message.pop("value", message.get("content", ""))
    if isinstance(content, list):  # content parts: only text and reasoning are kept
        parts = [part for part in content if isinstance(part, dict)]
        if thinking := "".join(str(part.get("thinking") or "") for part in parts):
            message.setdefault(_REASONING_KEYS[0], thinking)
        content = "".join(str(p.get("text") or "" if isinstance(p, dict) else p) for p in content)
    message |= {"role": _OTHER_ROLES.get(role, role), "content": str(content)}
    if thought := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        message |= dict.fromkeys(_REASONING_KEYS, thought)
    if isinstance(calls := message.pop("tool_calls", None), list) and calls:
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """Parses a tool call's arguments: OpenAI stores a JSON string, but templates take a dict."""
    with contextlib.suppress(TypeError, KeyError, ValueError):
        function = call["function"]
        return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    return call


def render(document: Document, tokenizer: Any) -> str:
    """The text that the model reads: a chat goes through its template, if it has one."""
    if isinstance(document, str):
        return f"{document}\n\n"
    messages, tools, _ = document
    if not tokenizer.chat_template:
        parts = [tools, *(message.get(key) for message in messages for key in MESSAGE_PARTS)]
        texts = (p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts if p)
        return "".join(f"{text}\n\n" for text in texts)
    remedy = "Correct that chat, or give it as text."
    try:
        text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    except Exception as error:  # a Jinja template can raise anything
        raise ValueError(
            f"The model's chat template refuses {short_repr(messages)}: {error}. {remedy}"
        ) from None
    for message in messages:  # many templates silently drop roles that they do not know
        if message["role"] not in ROLES and message["content"].strip() not in text:
            raise ValueError(
                f"The model's chat template drops the message {short_repr(message)}. "
                f"Give it one of the roles {', '.join(ROLES)}."
            )
    return text
