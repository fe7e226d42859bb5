"""Reads `name(key=literal, ...)` calls in linear time, without evaluating anything.

Python's own parser is used only for string literals: it would reject `from=1` and `get-time()`,
and a long `f()()()...` overflows its stack.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from vllm.entrypoints.generate.base.protocol import FunctionCall
from vllm.tool_parsers.utils import escape_ctrl_chars_in_strings, safe_literal_eval

MAX_CHARS = 2**18  # between one pair of tool call markers
MAX_DEPTH = 32  # of lists and dicts in an argument
MAX_NUMBER_CHARS = 100

# An unclosed string matches too, which keeps the scan linear.
_TOKEN = re.compile(
    r"""
      (?P<comment>\#[^\n]*)
    | (?P<raw>[rR])? (?P<quote>"{3}|'{3}|"|')
      (?P<body>(?:\\.|(?!(?P=quote)).)*) (?P<end>(?P=quote))?
    | (?P<word>[\w.+-]+)
    | \S
    """,
    re.DOTALL | re.VERBOSE,
)
_OPENING_FENCE = re.compile(r"\A```(?:(?:python3?|py)(?=\s))?")
_CONSTANTS = {"True": True, "False": False, "None": None}
_CONSTANTS |= {json.dumps(value): value for value in _CONSTANTS.values()}


def parse_calls(source: str) -> list[FunctionCall]:
    """Returns all the calls, or none if any of them is malformed or exceeds a limit."""
    if len(source) <= MAX_CHARS:
        with suppress(ValueError, SyntaxError):
            return list(_Reader(_OPENING_FENCE.sub("", source.strip()).removesuffix("```")).calls())
    return []


def parse_json_calls(source: str, name: str | None) -> list[FunctionCall]:
    """Like `parse_calls`, for a forced call's JSON: the arguments of `name`, or a list of calls."""
    if len(source) <= MAX_CHARS:
        with suppress(ValueError, SyntaxError, TypeError, KeyError):
            reader = _Reader(source)
            value = reader.value(depth=-1 if name else -3)  # enclosing levels do not count
            calls = [{"name": name, "parameters": value}] if name else value
            if not reader.tokens:
                return [_call(call["name"], call["parameters"]) for call in calls]
    return []


def open_quote(source: str) -> str:
    """Returns the opening quote of the string that `source` leaves unclosed, or ""."""
    unclosed = (token["quote"] for token in _TOKEN.finditer(source) if not token["end"])
    return next(filter(None, unclosed), "")


def _call(name: str, arguments: Any) -> FunctionCall:
    if not isinstance(arguments, dict):
        raise ValueError("arguments must have names")
    return FunctionCall(
        name=name, arguments=json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    )


def _string(token: re.Match[str]) -> str:
    if not token["end"]:
        raise ValueError("unclosed string")
    if token["raw"] or "\\" not in token["body"]:
        return token["body"]
    try:  # Try JSON first: the chat template shows earlier calls in JSON, where "\/" is a slash.
        text = json.loads(token[0], strict=False)
    except ValueError:
        text = safe_literal_eval(escape_ctrl_chars_in_strings(token[0]))
    # Joins surrogate pairs and refuses lone ones, which cannot be encoded in a response.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


def _scalar(word: str) -> Any:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if len(word) > MAX_NUMBER_CHARS:
        raise ValueError("number too long")
    for integer in (int, partial(int, base=0)):
        with suppress(ValueError):
            return integer(word)
    return float(word)


class _Reader:
    """A recursive descent parser. Raises ValueError or SyntaxError at the first bad token."""

    def __init__(self, source: str) -> None:
        self.tokens = deque(token for token in _TOKEN.finditer(source) if not token["comment"])

    def calls(self) -> Iterator[FunctionCall]:
        while self.tokens:
            name = self._word()
            self._expect("(")
            yield _call(name, self._pairs(self._word, "=", ")", depth=0))
            self._accept(",", ";")

    def value(self, depth: int) -> Any:
        if self.tokens and self.tokens[0]["quote"]:
            return _string(self.tokens.popleft())
        if depth < MAX_DEPTH:
            if self._accept("{"):
                return self._pairs(self._key, ":", "}", depth + 1)
            if self._accept("["):
                return [self.value(depth + 1) for _ in self._until("]")]
            if self._accept("("):
                items, comma = [], False
                for _ in self._until(")"):
                    items.append(self.value(depth + 1))
                    comma = comma or self._next_is(",")
                return items[0] if items and not comma else items
        return _scalar(self._word())

    def _pairs(self, key: Callable[[], str], sign: str, end: str, depth: int) -> dict[str, Any]:
        pairs = {}
        for _ in self._until(end):
            if (name := key()) in pairs:
                raise ValueError("repeated key")
            self._expect(sign)
            pairs[name] = self.value(depth)
        return pairs

    def _key(self) -> str:
        key = self.value(MAX_DEPTH)  # starting at the depth limit rules out lists and dicts
        return key if isinstance(key, str) else json.dumps(key, allow_nan=False)

    def _until(self, end: str) -> Iterator[None]:
        """Yields before each comma-separated item up to `end`, so that the caller can read it."""
        while not self._accept(end):
            yield
            if not self._next_is(end):
                self._expect(",")

    def _word(self) -> str:
        if not (self.tokens and self.tokens[0]["word"]):
            raise ValueError("expected a name or a number")
        return self.tokens.popleft()[0]

    def _next_is(self, *signs: str) -> bool:
        return bool(self.tokens) and self.tokens[0][0] in signs

    def _accept(self, *signs: str) -> bool:
        return self._next_is(*signs) and bool(self.tokens.popleft())

    def _expect(self, sign: str) -> None:
        if not self._accept(sign):
            raise ValueError(f"expected {sign}")
