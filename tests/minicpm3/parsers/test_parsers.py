import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import DelegatingParser

from tests.minicpm3.parsers import awkward
from tests.minicpm3.parsers.chat import NAMED, Chat, Reply, make_request
from vllm_loop_plugin.minicpm3.parsers import register_parsers
from vllm_loop_plugin.minicpm3.parsers.call_syntax import MAX_CHARS, MAX_DEPTH, MAX_NUMBER_CHARS

THINK, THOUGHT = "<|thought_start|>", "<|thought_end|>"
START, END = "<|tool_call_start|>", "<|tool_call_end|>"


def block(source):
    return f"{START}\n```python\n{source}\n```\n{END}"


def nested(depth):
    return "[" * depth + "]" * depth


def called(*calls, **fields):
    return Reply(calls=list(calls), finish="tool_calls", **fields)


BLOCK = block('f(from="a(b)", seats=2)\ng()')
CALLS = [("f", {"from": "a(b)", "seats": 2}), ("g", {})]
REPLY = f"{THINK}\nTwo steps.\n{THOUGHT}\n{BLOCK}\nOne moment."


@pytest.fixture(scope="module")
def chat():
    return Chat()


@pytest.fixture(scope="module")
def both():
    return Chat(reasoning_parser="minicpm3")


def test_the_tool_parser_alone_keeps_the_thought_out(chat):
    assert chat.reply(REPLY) == called(*CALLS, content="One moment.")


def test_the_reasoning_parser_returns_the_thought(both):
    assert both.reply(REPLY) == called(*CALLS, content="One moment.", reasoning="Two steps.")
    assert both.reply(REPLY, include_reasoning=False) == called(*CALLS, content="One moment.")


@pytest.mark.parametrize(
    ("after", "calls", "content"),
    [
        ("", [], ""),
        (BLOCK, CALLS, ""),
        (f"{BLOCK}\nOne moment.{BLOCK}", CALLS * 2, "One moment."),
        (BLOCK[:-1], [], BLOCK[:-1]),
        (block("f(1)"), [], block("f(1)")),
    ],
    ids=["nothing", "calls", "calls and text", "a cut block", "a bad block"],
)
def test_a_thought_that_is_never_closed_loses_nothing(chat, both, after, calls, content):
    text, finish = f"{THINK}\nTwo steps. {after}", "tool_calls" if calls else "stop"
    assert both.reply(text) == Reply(content, calls, "Two steps.", finish)
    assert both.reply(text, include_reasoning=False) == Reply(content, calls, "", finish)
    alone = chat.reply(text)
    assert (alone.calls, alone.finish) == (calls, finish)
    assert alone.content.split() == f"Two steps. {content}".split()
    assert chat.reply(text, tools=None) == Reply(f"Two steps. {after}")


def test_a_call_in_a_closed_thought_is_not_made(chat):
    assert chat.reply(f"{THINK}Maybe {BLOCK}?{THOUGHT}No.") == Reply("No.")


def test_the_reasoning_parser_alone():
    chat = Chat(None, "minicpm3")
    text, expected = f"{THINK} Easy. {THOUGHT}\n4 <", Reply("4 <", reasoning="Easy.")
    assert chat.whole(text, tools=None) == expected
    streams_all = hasattr(DelegatingParser(None), "_reasoning_engine_streams_all")
    assert chat.streamed([*text], tools=None) == (expected if streams_all else Reply(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Reply()),
        (" \n", Reply(" \n")),
        ("  plain <| text <\n", Reply("  plain <| text <\n")),
        (" <|thought_st", Reply(" <|thought_st")),
        ("a\ud800b", Reply("a?b")),
        (f"{THINK}cut <|thought_e", Reply(reasoning="cut <|thought_e")),
        (f"{THINK}{BLOCK}{THOUGHT}No.", Reply("No.", reasoning=BLOCK)),
        (f"{THINK}a{THOUGHT}{THINK}b{THOUGHT}", Reply(f"{THINK}b{THOUGHT}", reasoning="a")),
        (f"\n{BLOCK}\n", called(*CALLS)),
        (f"First {BLOCK}then{BLOCK}.", called(*CALLS, *CALLS, content="First then.")),
        (f"{START}f({END}{BLOCK}", called(*CALLS, content=f"{START}f({END}")),
        (f"{START}g(){END}", called(("g", {}))),
        (f"{START}```\n  g();g() # it's late\n```{END}", called(("g", {}), ("g", {}))),
        (f"{START}```python\na.b-c.import(){END}", called(("a.b-c.import", {}))),
    ],
    ids=ascii,
)
def test_layouts(both, text, expected):
    assert both.reply(text) == expected


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("[True, true, False, false, None, null]", [True, True, False, False, None, None]),
        ("[-1, +2, -.5, 1e-3, 0xff, 007, 1_000,]", [-1, 2, -0.5, 0.001, 255, 7, 1000]),
        ("{'a': [{'b': -1}],\n 2: ()}", {"a": [{"b": -1}], "2": []}),
        ("[(1), (1,), (1, 2)]", [1, [1], [1, 2]]),
        (f"'{END} ``` {START} {THINK} # {THOUGHT}'", f"{END} ``` {START} {THINK} # {THOUGHT}"),
        (f'["{END}", "{END}"]', [END, END]),
        (f'"""a "b\n{END}\\t\n"""', f'a "b\n{END}\t\n'),
        ("'it\\'s\n\\x41'", "it's\nA"),
        (r"r'\d\n'", r"\d\n"),
        (r'"\/ \" \\"', '/ " \\'),
        (r"""["\ud83d\ude00", '\ud83d\ude00', "北京"]""", ["😀", "😀", "北京"]),
        (nested(MAX_DEPTH), json.loads(nested(MAX_DEPTH))),
        ("9" * MAX_NUMBER_CHARS, 10**MAX_NUMBER_CHARS - 1),
    ],
)
def test_values(chat, source, value):
    reply = chat.reply(block(f"f(class={source})"))
    assert json.dumps(reply.calls) == json.dumps([("f", {"class": value})])  # 1 is not True


BAD_VALUES = [
    *["NaN", "nan", "-Infinity", "inf", "1e999", "{NaN: 1}", "1j", "b'x'", "...", "{1, 2}"],
    *[r"'\ud800'", r'"\udc00"', r'{"\ud800": 1}', r"'\N{no}'", r"'\x'", "'open", "[1)", "[,]"],
    *["x", "1+1", "--1", "g()", "f'{1}'", "{[]: 1}", "{1: 1, '1': 2}", "lambda: 1", "\0", ""],
    nested(MAX_DEPTH + 1),
    "9" * (MAX_NUMBER_CHARS + 1),
]
BAD_CALLS = ["", "f", "f(1)", "f(a=1, a=2)", "f(a=1 b=2)", "f(**{})", "f()()", "g()\nf(", "x = f()"]


@pytest.mark.parametrize("source", BAD_CALLS + [f"f(a={value})" for value in BAD_VALUES], ids=ascii)
def test_a_bad_call_is_text(chat, source):
    text = f"{block(source)}\nSorry."
    assert chat.reply(text) == Reply(text)


def test_a_call_is_never_run(chat, tmp_path):
    text = block(f"f(a=open({str(tmp_path / 'made')!r}, 'w'))")
    assert chat.reply(text) == Reply(text)
    assert not list(tmp_path.iterdir())


def test_a_call_cut_off_anywhere_is_text(chat):
    for end in range(len(BLOCK)):
        text = f"Wait. {BLOCK[:end]}"
        assert chat.reply(text, "length") == Reply(text, finish="length")


def test_the_size_limit(chat):
    value = "x" * (MAX_CHARS - len("f(a='')"))
    assert chat.whole(f"{START}f(a='{value}'){END}") == called(("f", {"a": value}))
    text = f"{START}f(a='{value}x'){END}"
    assert chat.whole(text) == Reply(text)


@pytest.mark.parametrize(("head", "unit"), awkward.REPLIES)
def test_a_long_malformed_reply_is_no_call(both, head, unit):
    assert not awkward.parse_whole_and_streamed(both, head, unit, MAX_CHARS // 16)


def test_nothing_waits_longer_than_it_must(both):
    deltas = [f"{THINK}a", f"{THOUGHT}b <", f"c{BLOCK[:-1]}", ">", "d", ""]
    sent = [chunk["delta"] for chunk in both.chunks(deltas)[1:]]
    assert sent[:3] == [{"reasoning": "a"}, {"content": "b "}, {"content": "<c"}]
    assert len(sent[3]["tool_calls"]) == 2
    assert sent[4:] == [{"content": "d"}, {}]


@pytest.mark.parametrize("fields", [{"tools": None}, {"tool_choice": "none"}], ids=str)
def test_calls_that_are_not_allowed_stay_text(chat, fields):
    assert chat.reply(REPLY, **fields) == Reply(f"{BLOCK}\nOne moment.")


def test_a_null_tool_choice_loses_no_call(chat):
    is_auto = make_request(tool_choice=None).tool_choice == "auto"  # depends on vLLM's version
    assert chat.reply(BLOCK, tool_choice=None) == (called(*CALLS) if is_auto else Reply(BLOCK))


def test_one_call_if_parallel_calls_are_off(chat):
    assert chat.reply(BLOCK, parallel_tool_calls=False) == called(CALLS[0])


@pytest.mark.parametrize("server", ["chat", "both"])
@pytest.mark.parametrize(
    ("choice", "forced", "expected"),
    [
        ("required", [{"name": name, "parameters": args} for name, args in CALLS], called(*CALLS)),
        (NAMED, {"a": [END, None]}, Reply(calls=[("f", {"a": [END, None]})])),
    ],
    ids=["required", "named"],
)
def test_forced_calls(request, server, choice, forced, expected):
    chat, text = request.getfixturevalue(server), json.dumps(forced)
    assert chat.reply(text, tool_choice=choice) == expected
    assert chat.reply(text[:-1], "length", tool_choice=choice) == Reply(text[:-1], finish="length")


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_forced_calls_have_the_same_limits(chat, choice):
    def calls(arguments):
        text = arguments if choice == NAMED else f'[{{"name": "f", "parameters": {arguments}}}]'
        reply = chat.whole(text, tool_choice=choice)
        assert reply.content == ("" if reply.calls else text)
        return reply.calls

    assert calls(f'{{"a": {nested(MAX_DEPTH)}}}')
    for arguments in (f'{{"a": {nested(MAX_DEPTH + 1)}}}', '{"a": 1e999}', "[]", "{} {}"):
        assert not calls(arguments)


@pytest.mark.parametrize(("choice", "forced"), [("auto", False), ("required", True), (NAMED, True)])
def test_a_forced_call_has_a_grammar_from_the_first_token(both, choice, forced):
    request = make_request(tool_choice=choice)
    parser = both.parser(request)
    request = parser.adjust_request(request)
    assert (request.structured_outputs is not None) == forced
    assert request.resolve_reasoning_ended(parser, [1]) is True


@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ("auto", block("f(a=1)")),
        ("auto", THINK + block("f(a=1)")),
        ({"type": "function", "name": "f"}, '{"a":1}'),
    ],
)
def test_the_responses_api(chat, choice, text):
    tools = [{"type": "function", "name": "f", "parameters": {"type": "object"}}]
    request = ResponsesRequest(input="Hi", tools=tools, tool_choice=choice)
    _, content, calls = chat.parser(request).parse(text, request, enable_auto_tools=True)
    assert (content, [(c.name, c.arguments) for c in calls]) == (None, [("f", '{"a": 1}')])


def test_registering_imports_nothing(monkeypatch):
    for name in ("vllm.tool_parsers", *(n for n in sys.modules if "loop_plugin.parsers." in n)):
        monkeypatch.delitem(sys.modules, name)
    before = set(sys.modules)
    register_parsers()
    assert set(sys.modules) == before


def cut(data, text):
    ends = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    return [text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True)]


PIECES = st.sampled_from(
    [THINK, THOUGHT, START, END, BLOCK, "```", "f(a=", "g()", "<|", '"""', *"<'\"\\#) \n1é"]
)
STRINGS = st.text() | st.lists(PIECES).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | STRINGS,
    lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner),
    max_leaves=8,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["a", "from", "None", "x-y", "城市"]), VALUES)


@given(st.lists(ARGUMENTS, min_size=1, max_size=3), st.sampled_from([repr, json.dumps]), st.data())
def test_any_calls_survive_any_cuts(chat, calls, show, data):
    lines = [", ".join(f"{key}={show(value)}" for key, value in call.items()) for call in calls]
    text = f"{THINK}Hm.{THOUGHT}\n" + block("\n".join(f"f({line})" for line in lines))
    expected = called(*[("f", call) for call in calls])
    assert chat.streamed(cut(data, text)) == chat.whole(text) == expected


@pytest.mark.parametrize("server", ["chat", "both"])
@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize("head", ["", THINK, f"{START}f(a="])
def test_any_text_is_the_same_streamed_and_whole(request, server, choice, head):
    chat = request.getfixturevalue(server)

    @given(st.lists(PIECES, max_size=20), st.data())
    def check(pieces, data):
        text = head + "".join(pieces)
        whole = chat.whole(text, tool_choice=choice)
        assert chat.streamed(cut(data, text), tool_choice=choice) == whole
        if not whole.calls and not text.lstrip().startswith(THINK):
            assert whole.content == text
        if head == THINK and THOUGHT not in text and not whole.calls:
            kept = whole.reasoning + whole.content
            assert "".join(kept.split()) == "".join(text.removeprefix(THINK).split())

    check()
