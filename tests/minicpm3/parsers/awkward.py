"""Long replies that could make a parser go over its text again and again."""

from tests.minicpm3.parsers.chat import make_request

THINK, START, END = "<|thought_start|>", "<|tool_call_start|>", "<|tool_call_end|>"
# A head, and a unit that is repeated after it.
REPLIES = [
    *[(f"{START}f(a=", unit) for unit in ("[", "-", "9", "a.", "()", "\\", " ", "'\\", "#")],
    (f"{START}f(a=[", "1,"),
    (f"{START}f(a='", END),
    ("", START),
    ("", START + END),
    ("", " "),
    (f"{THINK}a", " "),
    (THINK, START),
]


def parse_whole_and_streamed(chat, head, unit, size):
    """Returns the calls found either way."""
    text, request = head + unit * (size // len(unit)) + END, make_request()
    calls = list(chat.parser(request).parse(text, request, enable_auto_tools=True)[2] or ())
    parser = chat.parser(request)
    for at in range(0, len(text), 16):
        is_last = at + 16 >= len(text)
        delta = parser.parse_delta(text[at : at + 16], [1], request, [1], finished=is_last)
        calls += delta.tool_calls if delta else ()
    return calls
