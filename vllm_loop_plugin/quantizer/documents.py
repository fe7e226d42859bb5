"""Calibration files, and the texts that come with the package."""

import json
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from vllm_loop_plugin.checkpoint.downloads import refuse_lfs_pointer
from vllm_loop_plugin.checkpoint.fields import brief

Chat = list[dict[str, str]]  # each message's role and content
Document = str | Chat

MAX_FILE_BYTES = 256 << 20
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEYS = ("text", "content")
_QUESTION_KEYS = ("instruction", "prompt", "question", "context", "input")
_ANSWER_KEYS = ("completion", "response", "answer", "output")
_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = 'Give each line as {"text": "..."} or {"messages": [{"role": ..., "content": ...}]}.'


def built_in(name: str) -> list[Document]:
    """In these files a line of `%%` ends a document, and one of `==` ends a turn of a chat."""
    text = (files(__package__) / "texts" / f"{name}.txt").read_text(encoding="utf-8")
    documents = (part.split("\n==\n") for part in text.strip().split("\n%%\n"))
    return [turns[0] if len(turns) == 1 else _dialogue(turns) for turns in documents]


def _dialogue(turns: list[str]) -> Chat:
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]


def read_documents(path: Path) -> list[Document]:
    """Plain text, JSON Lines or a JSON array."""
    text = _read_text(path)
    if path.suffix.lower() not in _JSON_SUFFIXES and not _JSON_START.match(text):
        return [text.strip()]
    documents = []
    for line, record in _records(path, text):
        try:
            documents.append(_document(record))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}. {_FORMS}") from None
    return documents


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"--calibration {path} cannot be read: {error.strerror}.") from None
    refuse_lfs_pointer(path, content)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, far more than calibration uses. "
            "Give a part of it, such as the output of `shuf -n 2000`."
        )
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, 16 or 32
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not text in UTF-8 or UTF-16 (see byte {error.start}). Save it as UTF-8; "
            "unpack an archive, and export a table as JSON Lines."
        ) from None
    return re.sub(r"\r\n?", "\n", text)


def _records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    decoder, line, counted, end = json.JSONDecoder(strict=False), 1, 0, 0
    while (start := _BETWEEN_RECORDS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}, is not JSON ({error}). {_FORMS}") from None
        is_array = isinstance(value, list) and not _is_chat(value)
        yield from ((line, record) for record in (value if is_array else [value]))


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(message, dict) and ("role" in message or "from" in message) for message in value
    )


def _document(record: Any) -> Document:
    if isinstance(record, str):
        return _text(record)
    if _is_chat(record):
        return [_message(message) for message in record]
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        if chats := [
            fields[key] for key in _CHAT_KEYS if fields.get(key) and _is_chat(fields[key])
        ]:
            return _document(chats[0])
        text, question, answer = (
            [_text(value) for value in map(fields.get, keys) if value and isinstance(value, str)]
            for keys in (_TEXT_KEYS, _QUESTION_KEYS, _ANSWER_KEYS)
        )
        if text:
            return text[0]
        if question:
            return _dialogue(["\n\n".join(question), *answer[:1]])
        known = [
            fields[key] for key in (*_CHAT_KEYS, *_TEXT_KEYS, *_QUESTION_KEYS) if key in fields
        ]
        if known and not any(known):  # a table's empty cells
            return "".join(answer[:1])
    raise ValueError(f"{brief(record)} holds no text under a known key")


def _message(message: dict[str, Any]) -> dict[str, str]:
    if "content" not in message and "value" not in message and "tool_calls" not in message:
        raise ValueError(f"the message {brief(message)} has no content")
    role = str(message.get("role", message.get("from"))).lower()
    content = message.get("content", message.get("value")) or ""
    if isinstance(content, list):  # parts, of which only text is used
        content = "".join(str(p.get("text") or "" if isinstance(p, dict) else p) for p in content)
    return {"role": _ROLES.get(role, role), "content": _text(str(content))}


def _text(value: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return value.encode(errors="replace").decode()
