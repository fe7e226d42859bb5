"""Splits a reply as it streams in: an optional thought, then blocks of tool calls and text.

The markers are ordinary text to the tokenizer, so a delta can end inside one. A non-streaming
reply is fed as one final delta, so both modes agree. Buffered text is never scanned twice.
"""

from collections.abc import Sequence

from vllm.entrypoints.generate.base.protocol import DeltaMessage, DeltaToolCall, FunctionCall
from vllm.tool_parsers.utils import partial_tag_overlap

from vllm_loop_plugin.minicpm3.parsers.call_syntax import open_quote, parse_calls, parse_json_calls

THOUGHT_START, THOUGHT_END = "<|thought_start|>", "<|thought_end|>"
CALLS_START, CALLS_END = "<|tool_call_start|>", "<|tool_call_end|>"


def delta_message(
    reasoning: str, content: str, tool_calls: Sequence[DeltaToolCall] = ()
) -> DeltaMessage | None:
    """Leaves out empty fields, since vLLM sends each one that is set. None sends no chunk."""
    fields = {"reasoning": reasoning, "content": content, "tool_calls": list(tool_calls)}
    fields = {name: value for name, value in fields.items() if value}
    return DeltaMessage(**fields) if fields else None


def _hold_back(text: str, markers: list[str], final: bool) -> tuple[str, str]:
    """Splits `text` into what is safe to emit, and a tail that may be the start of a marker."""
    cut = len(text) - (0 if final else max(partial_tag_overlap(text, each) for each in markers))
    return text[:cut], text[cut:]


def _drain(pieces: list[str]) -> str:
    text = "".join(pieces)
    pieces.clear()
    return text


class ThoughtSplitter:
    """Splits off the thought that opens a reply, without the white space around it.

    The model may never close its thought. The thought then ends at the first block of calls. If
    the caller cannot return a thought (`drops_thought`), an unclosed one is passed on as content.
    """

    def __init__(self, drops_thought: bool = False) -> None:
        self._state = self._before
        # Text that belongs to the thought if an end marker follows, and is content otherwise.
        self._undecided: list[str] = []
        self._is_undecided = drops_thought
        self._drops_thought = drops_thought
        self._tail = ""
        self._space: list[str] = []
        self._has_thought = False

    def feed(self, delta: str, final: bool) -> tuple[str, str]:
        """Returns the next piece of the thought, and the next piece of the text after it."""
        # A lone surrogate would fail the response when it is serialized.
        text, self._tail = self._tail + delta.encode(errors="replace").decode(), ""
        return self._state(text, final)

    def _before(self, text: str, final: bool) -> tuple[str, str]:
        start = text.lstrip()
        if start.startswith(THOUGHT_START):
            self._space.clear()
            self._state = self._inside
            return self._inside(start.removeprefix(THOUGHT_START), final)
        if THOUGHT_START.startswith(start) and not final:
            self._space.append(text.removesuffix(start))
            self._tail = start
            return "", ""
        self._state = self._rest
        return "", _drain(self._space) + text

    def _inside(self, text: str, final: bool) -> tuple[str, str]:
        text, closed, rest = text.partition(THOUGHT_END)
        if not closed:
            text, self._tail = _hold_back(text, [THOUGHT_END, CALLS_START], final)
        if self._is_undecided:
            self._undecided.append(text)
            text = ""
        elif CALLS_START in text:
            text, _, block = text.partition(CALLS_START)
            self._undecided.append(CALLS_START + block)
            self._is_undecided = True
        if closed:
            text += _drain(self._undecided)
        elif final:
            rest = _drain(self._undecided)
        if closed or final:
            self._state = self._after
            _, rest = self._after(rest, final)
        return "" if self._drops_thought else self._trimmed(text), rest

    def _trimmed(self, text: str) -> str:
        """Strips the thought: trailing white space is held until more of the thought follows."""
        if not self._has_thought:
            text = text.lstrip()
        thought = text.rstrip()
        space = text[len(thought) :]
        if thought:
            self._has_thought = True
            thought = _drain(self._space) + thought
        self._space.append(space)
        return thought

    def _after(self, text: str, final: bool) -> tuple[str, str]:
        if text := text.lstrip():
            self._state = self._rest
        return "", text

    def _rest(self, text: str, final: bool) -> tuple[str, str]:
        return "", text


class CallSplitter:
    """Separates text from calls. A block is buffered until it ends, since it may be malformed."""

    def __init__(self) -> None:
        self._tail = ""
        self._block: list[str] = []  # from the start marker on; empty outside a block
        self._unscanned: list[str] = []  # the part of the block after its last marker
        self._quote = ""
        self._space: list[str] = []
        self._has_text = self._has_calls = False

    def feed(self, delta: str, final: bool) -> tuple[str, list[FunctionCall]]:
        """Returns the next piece of text, and the calls that `delta` completes."""
        text, start = self._tail + delta, 0
        content, calls = [], []
        while (end := text.find(self._marker, start)) >= 0:
            content.append(self._take(text[start:end]))
            start = end + len(self._marker)
            if not self._block:
                self._block.append(CALLS_START)
            elif self._ends_block():
                block = _drain(self._block)
                if parsed := parse_calls(block[len(CALLS_START) : -len(CALLS_END)]):
                    calls += parsed
                    self._has_calls = True
                else:
                    content.append(self._text(block))
        text, self._tail = _hold_back(text[start:], [self._marker], final)
        content.append(self._take(text))
        if final:
            content.append(self._text(_drain(self._block) + _drain(self._unscanned), final))
        return "".join(content), calls

    @property
    def _marker(self) -> str:
        return CALLS_END if self._block else CALLS_START

    def _take(self, text: str) -> str:
        if not self._block:
            return self._text(text)
        self._unscanned.append(text)
        return ""

    def _ends_block(self) -> bool:
        """Whether the end marker just found is outside any string argument."""
        self._block.append(_drain(self._unscanned) + CALLS_END)
        # The space keeps the quote from merging with quotes that follow it.
        self._quote = open_quote(f"{self._quote} {self._block[-1]}")
        return not self._quote

    def _text(self, text: str, final: bool = False) -> str:
        """Drops the white space that only surrounds calls at the start of a reply."""
        if self._has_text:
            return text
        self._space.append(text)
        self._has_text = bool(text.strip())
        if not (self._has_text or final):
            return ""
        text = _drain(self._space)
        return text.lstrip() if self._has_calls else text


class JsonCallSplitter:
    """For a forced call, where the whole reply is JSON. `name` is the tool, if one was named."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._reply: list[str] = []

    def feed(self, delta: str, final: bool) -> tuple[str, list[FunctionCall]]:
        self._reply.append(delta)
        if not final:
            return "", []
        reply = _drain(self._reply)
        calls = parse_json_calls(reply, self._name)
        return "" if calls else reply, calls
