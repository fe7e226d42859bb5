"""Finds the columns of a table that hold its text, and turns each row into a document."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_loop_plugin.base.validation import short_repr
from vllm_loop_plugin.tools.text.chats import Chat, Document, is_chat, read_message

Row = tuple[str, Any]  # where it is, such as "line 3", and its value
Record = dict[str, Any]

_SYSTEM = ("system", "system_prompt")
_CHAT = ("messages", "conversations", "conversation")
_TEXT = ("text", "content")
_QUESTION = ("instruction", "prompt", "question", "problem", "context", "input")
_ANSWER = ("completion", "response", "answer", "output", "solution")
_TOOLS = "tools"
_MAIN = (*_CHAT, *_TEXT, *_QUESTION)
_METADATA = re.compile(
    r"(.*[_ ])?(id|url|source|meta|metadata|category|date|time|timestamp|author|license|language)"
)
# Matches ids, URLs, numbers and dates. Only ASCII counts, since Chinese prose has no spaces either.
_NO_PROSE = re.compile(r"[!-~]*(?<![.?!])|[\d\s:/.,+-]*")
# An unused column with more prose than this share of the used text makes the choice ambiguous.
_MAX_UNUSED_SHARE = 0.1


def to_documents(
    name: str, rows: Sequence[Row], named: Sequence[str], flag: str, prefers_pairs: bool
) -> tuple[list[Document], list[str]]:
    """Returns the documents and the unused columns. `named` is the value of `flag`."""
    ask = f"Name the columns to use with {flag}, a question before its answer."
    records = [(place, _record(name, place, value)) for place, value in rows]
    columns = list(dict.fromkeys(column for _, record in records for column in record))
    if prefers_pairs and not named:
        records = [(place, _without_joined_text(record)) for place, record in records]
    chosen = [_key(column) for column in named] or _only_text(columns, [r for _, r in records])
    if absent := [column for column in chosen if column not in columns]:
        raise ValueError(f"{name} has no column {absent[0]!r}, only {quoted_list(columns)}. {ask}")
    documents, used = [], set()
    unused_size: Counter[str] = Counter()
    used_size: Counter[str] = Counter()
    for place, record in records:
        try:
            keys = (
                [key for key in chosen if _is_filled(record.get(key))]
                if chosen
                else _known_keys(record)
            )
            documents.append(_document(record, keys))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name}, {place}: {error}. {ask}") from None
        used.update(keys)
        text = "\n".join(_strings([record[key] for key in keys]))
        for column in set() if chosen else record.keys() - keys:
            if not _METADATA.fullmatch(column) and (size := _prose_size(record[column], text)):
                unused_size[column] += size
                used_size[column] += len(text)
    if unclear := [c for c in columns if unused_size[c] > _MAX_UNUSED_SHARE * used_size[c]]:
        candidates = [column for column in columns if column in used or column in unclear]
        raise ValueError(
            f"{name} has text in {quoted_list(candidates)}, and it is unclear what to do with "
            f"{quoted_list(unclear)}. {ask}"
        )
    return documents, [column for column in columns if column not in used]


def quoted_list(names: Sequence[str], limit: int = 20) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(repr(name[:80]) for name in names[:limit]) + more


def _key(column: str) -> str:
    return column.strip().lower()


def _record(name: str, place: str, value: Any) -> Record:
    if isinstance(value, dict):
        return {_key(column): cell for column, cell in value.items()}
    if isinstance(value, str) or is_chat(value):
        return {"text" if isinstance(value, str) else "messages": value}
    raise ValueError(
        f'{name}, {place}: {short_repr(value)} is not a record. Write {{"text": "..."}}.'
    )


def _without_joined_text(record: Record) -> Record:
    """Some data sets repeat each prompt and its completion in a third column, as one text."""
    rest = {key: cell for key, cell in record.items() if key not in _TEXT}
    text = "\n".join(_strings([record.get(key) for key in _TEXT]))
    parts = (list(_strings([rest.get(key) for key in keys])) for keys in (_QUESTION, _ANSWER))
    is_joined = all(cells and all(cell.strip() in text for cell in cells) for cells in parts)
    return rest if is_joined else record


def _only_text(columns: list[str], records: list[Record]) -> list[str]:
    """If no column has a known name, returns the only column that holds prose, if there is one."""
    if set(columns) & set(_MAIN):
        return []
    found = [c for c in columns if any(_prose_size(record.get(c)) for record in records)]
    # A name that is not an identifier is probably the first row of a table without a header.
    return found if len(found) == 1 and found[0].isidentifier() else []


def _known_keys(record: Record) -> list[str]:
    def filled(keys: Sequence[str]) -> list[str]:
        cells = ((key, record.get(key)) for key in keys)
        return [key for key, cell in cells if cell and (isinstance(cell, str) or is_chat(cell))]

    system, tools = filled(_SYSTEM)[:1], [_TOOLS] if record.get(_TOOLS) else []
    if chats := filled(_CHAT):
        return [*system, chats[0], *tools]
    if texts := filled(_TEXT):
        return texts[:1]
    answers = [key for key in _ANSWER if key in filled(_ANSWER) or _is_number(record.get(key))]
    # Take the longest answer, which prefers a worked solution to its bare result.
    answer = sorted(answers, key=lambda key: -len(str(record[key])))[:1]
    if questions := filled(_QUESTION):
        return [*system, *questions, *answer, *tools]
    known = [record[key] for key in _MAIN if key in record]
    if answer or not any(known or record.values()):  # a row with empty cells
        return answer
    raise ValueError(f"it is unclear which of {quoted_list(list(record))} holds the text")


def _is_filled(cell: object) -> bool:
    return bool(cell) or _is_number(cell)


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float)


def _document(record: Record, keys: list[str]) -> Document:
    cells = {key: _parsed(key, record[key]) for key in keys}
    tools = cells.pop(_TOOLS, None)
    for key, cell in cells.items():
        if not (isinstance(cell, str) or is_chat(cell) or _is_number(cell)):
            raise ValueError(f"{key!r} holds {short_repr(cell)}, which is neither text nor a chat")
    last = next(reversed(cells), "text")
    is_prose = last in _TEXT or (len(cells) == 1 and last not in _QUESTION)
    if is_prose and not any(map(is_chat, cells.values())):
        return "\n\n".join(map(str, cells.values()))
    messages: list[dict[str, Any]] = []
    examples = 0
    for key, cell in cells.items():
        if key == last:
            replies = (n for n, each in enumerate(messages, 1) if each["role"] == "assistant")
            examples = max(replies, default=0)
        is_answer = key == last and key not in _QUESTION
        role = "system" if key in _SYSTEM else "assistant" if is_answer else "user"
        if is_chat(cell):
            turns = list(map(read_message, cell))
            # A data set may repeat the prompt, or the system message, at the start of the chat.
            messages = turns if turns[: len(messages)] == messages else messages + turns
        elif messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n\n{cell}"
        else:
            messages.append({"role": role, "content": str(cell)})
    return Chat(messages, tools if isinstance(tools, list) and tools else None, examples)


def _parsed(key: str, cell: Any) -> Any:
    """Parses a chat or tool list that is stored as a JSON string, as in CSV and many data sets."""
    if key in (*_CHAT, _TOOLS) and isinstance(cell, str) and cell.lstrip().startswith("[{"):
        try:
            return json.loads(cell)
        except ValueError as error:
            raise ValueError(f"{key!r} is not JSON ({error})") from None
    return cell


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


def _prose_size(cell: Any, used_text: str = "") -> int:
    """Counts the characters of prose in `cell` that do not already occur in `used_text`."""
    texts = (text.strip() for text in _strings(cell))
    return sum(len(t) for t in texts if not _NO_PROSE.fullmatch(t) and t not in used_text)
