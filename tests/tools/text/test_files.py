"""From calibration files, as people and their tools save them, to documents."""

import bz2
import csv
import gzip
import importlib
import io
import json
import lzma
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_loop_plugin.tools.text import tables, text_files
from vllm_loop_plugin.tools.text.chats import Chat
from vllm_loop_plugin.tools.text.documents import read_documents

FRENCH = "Le café était fermé, et nous sommes rentrés à la maison.\nMa mère dormait déjà."
PROSE = f"{FRENCH} 很晚了 👨‍🎨"
ENGLISH = "The ferry leaves at nine, and a “naïve” visitor pays £5 for it."
RUSSIAN = "Привет, мир. Это обычный текст для проверки.\n" * 30
SYSTEM = {"role": "system", "content": "Be brief."}
MESSAGES = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
CHAT = Chat(MESSAGES)
SHARE_GPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]
PARTS = [{"type": "image"}, {"type": "text", "text": "Why?"}]
CELLS = ["007", "NA", 'He said "no", twice;\nthen left.', "1.10", FRENCH]


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.jsonl", columns=()):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_documents(str(tmp_path / name), columns)[0]

    return read


def as_csv(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline, read):
    for text in (PROSE, RUSSIAN.strip(), "Plain words, and no accent."):
        assert read(text.replace("\n", newline).encode(encoding), "a.txt") == [text]
    line = json.dumps({"text": PROSE}, ensure_ascii=False) + 2 * newline
    assert read((2 * line).encode(encoding), "no-suffix") == [PROSE, PROSE]


@pytest.mark.parametrize("text", [FRENCH, "Não há informação, você é português.", ENGLISH])
def test_windows_1252(text, read, caplog):
    assert read(text, "a.txt") == [text]
    assert "Windows-1252" not in caplog.text
    assert read(text.encode("cp1252"), "a.txt") == [text]
    assert "a.txt is read as Windows-1252" in caplog.text


def test_a_thought_among_the_parts_of_a_reply_is_kept(read):
    parts = [{"type": "thinking", "thinking": "Let me see."}, {"type": "text", "text": "So."}]
    (chat,) = read(json.dumps({"messages": [MESSAGES[0], {"role": "assistant", "content": parts}]}))
    reply = chat.messages[1]
    assert (reply["reasoning_content"], reply["content"]) == ("Let me see.", "So.")


@given(text=st.text(st.sampled_from("abc  \n_=()[]{}#*|+-éß—→“”"), min_size=1, max_size=3000))
def test_utf_8_is_never_taken_for_another_encoding(text, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "utf-8.txt"
    path.write_bytes(text.encode())
    assert text_files.read_text(path) == text


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(suffix, module, read):
    for name, content in {"a.jsonl": '"a b"', "a.csv": "text\na b", "a.txt": "a b"}.items():
        assert read(module.compress(content.encode()), f"{name}.{suffix}") == ["a b"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("a", "a"),
        ({"id": 1, "Text": "a\u2028b"}, "a\u2028b"),
        ({"text": None}, ""),
        ({"text": "a", "messages": []}, "a"),
        ({"text": "a", "link": "https://example.org/a", "source": "The Daily Ferry"}, "a"),
        ({"text": 3 * FRENCH, "title": "Un soir"}, 3 * FRENCH),
        ({"text": "Q: Why so? A: Just so.", "input": "Why so?"}, "Q: Why so? A: Just so."),
        ({"id": "a1", "body": "The only text."}, "The only text."),
        ({"text": "", "prompt": "Why?", "response": "", "output": "Because."}, CHAT),
        ({"messages": []}, ""),
        ({"prompt": "", "completion": "a"}, "a"),
        ({"id": 1, "answer": "a"}, "a"),
        (MESSAGES, CHAT),
        ({"messages": MESSAGES, "prompt": "Why?"}, CHAT),
        ({"messages": json.dumps(MESSAGES)}, CHAT),
        ({"messages": [{"role": "user", "content": PARTS}]}, Chat(MESSAGES[:1])),
        ({"conversations": SHARE_GPT}, CHAT),
        ({"system": "Be brief.", "conversations": SHARE_GPT}, Chat([SYSTEM, *MESSAGES])),
        ({"system": "Be brief.", "messages": [SYSTEM, *MESSAGES]}, Chat([SYSTEM, *MESSAGES])),
        ({"prompt": "Why?", "completion": "Because."}, CHAT),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, CHAT),
        ({"prompt": "Why?"}, Chat(MESSAGES[:1])),
        ({"question": "Why?", "solution": "Because."}, CHAT),
        ({"problem": "Why?", "answer": 7, "solution": "Because."}, CHAT),
        ({"instruction": "Why?", "input": "", "output": "Because."}, CHAT),
    ],
)
def test_records_as_lines_and_as_an_array(record, expected, read):
    assert read(f"{json.dumps(record)}\n" * 2) == [expected] * 2
    assert read(json.dumps([record] * 2, indent=2), "a.json") == [expected] * 2


def test_records_of_several_kinds_in_one_file(read):
    records = ["a", {"text": "b"}, {"prompt": MESSAGES}, {"prompt": "Why?", "output": "Because."}]
    assert read("\n".join(map(json.dumps, records))) == ["a", "b", CHAT, CHAT]


def test_tools_and_their_calls_are_kept(read):
    call = {"function": {"name": "go", "arguments": '{"to": "sea"}'}}
    reply, tools = {"role": "assistant", "content": None, "tool_calls": [call]}, [{"name": "go"}]
    (chat,) = read(json.dumps({"messages": [reply], "tools": tools}))
    assert chat.tools == tools
    assert chat.messages[0]["tool_calls"][0]["function"]["arguments"] == {"to": "sea"}


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"question": "Why?", "Reply": "Because."}, ["question", " reply"], CHAT),
        ({"question": "Why?", "reply": "Because."}, ["question"], Chat(MESSAGES[:1])),
        ({"source": "Why?", "target": "Because."}, ["source", "target"], CHAT),
        ({"a": "Because.", "q": "Why?"}, ["q", "a"], CHAT),
        ({"title": "A day", "text": "It rained."}, ["title", "text"], "A day\n\nIt rained."),
        (
            {"prompt": "Why?", "chosen": MESSAGES, "rejected": "No idea."},
            ["prompt", "chosen"],
            CHAT,
        ),
    ],
)
def test_unclear_columns_are_named_and_can_be_chosen(record, columns, expected, read):
    with pytest.raises(ValueError, match="--calibration-columns") as refusal:
        read(json.dumps(record))
    assert all(repr(column.lower()) in str(refusal.value) for column in record)
    assert read(json.dumps(record), columns=columns) == [expected]
    with pytest.raises(ValueError, match="has no column 'other', only"):
        read(json.dumps(record), columns=["other"])


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_csv_file_gives_its_text_column_as_text(delimiter, encoding, read):
    rows = [(n, f"https://example.org/{n}", cell) for n, cell in enumerate(CELLS)]
    table = as_csv([(), ("id", "url", " Text"), *rows, ("", "", "")], delimiter)
    assert read(table.encode(encoding), "a.CSV") == CELLS
    assert read(table.encode(encoding), "a.txt", ["text"]) == CELLS


def test_a_space_after_a_separator_is_text_unless_the_header_has_one(read):
    assert read('id, text\n1, "Yes, and no"', "a.csv") == ["Yes, and no"]
    assert read("id,text\n1,    return x", "a.csv") == ["    return x"]


@pytest.fixture
def datasets():
    """An extra, so `make test-gpu` must be able to collect this file without it."""
    return importlib.import_module("datasets")


@pytest.mark.parametrize("name", ["a [1].parquet", "a.arrow"])
def test_a_table_gives_what_its_json_lines_give(name, datasets, tmp_path):
    records = [
        {"text": None, "prompt": MESSAGES[:1], "completion": MESSAGES[1:], "id": 1},
        {"text": "007", "prompt": None, "completion": None, "id": 2},
    ]
    table = datasets.Dataset.from_list(records)
    table.to_parquet(tmp_path / "table")
    table.save_to_disk(tmp_path / "saved")
    written = next(tmp_path.glob("saved/*.arrow" if name.endswith("arrow") else "table"))
    path = written.rename(tmp_path / name)
    assert read_documents(str(path)) == ([CHAT, "007"], ["id"])


def test_a_long_table_is_sampled_from_all_over(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    datasets.Dataset.from_dict({"text": list("abcdefghi")}).to_parquet(tmp_path / "a.parquet")
    assert read_documents(str(tmp_path / "a.parquet"))[0] == ["a", "d", "g"]


def test_a_name_that_is_no_path_is_streamed_from_the_hub(datasets, tmp_path, monkeypatch):
    def load_dataset(name, subset, split, streaming, **_):
        table = datasets.Dataset.from_dict({"text": [f"{name} {subset} {split} {streaming}"]})
        return table.to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    assert read_documents("example/chats")[0] == ["example/chats None train True"]
    assert read_documents("example/chats:en:test")[0] == ["example/chats en test True"]
    (tmp_path / "data").mkdir()
    for mistyped in ("data/chats", "dtaa/chats.jsonl"):
        with pytest.raises(ValueError, match="No such file"):
            read_documents(mistyped)


def test_only_tables_need_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read('{"text": "a"}') == read("text\na", "a.csv") == ["a"]
    with pytest.raises(ValueError, match="pip install datasets"):
        read("PAR1", "a.parquet")


def test_prose_may_begin_with_a_bracket(read):
    assert read("[1] See {a}.", "a.txt") == ["[1] See {a}."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3, is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: it is unclear which of 'body'"),
        ("a.jsonl", '{"text": [1, 2]}', "line 1: it is unclear"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "has no content"),
        ("a.json", '["a", 1]', "record 2: 1 is not a record"),
        ("a.json", "[" * 100_000, "is not JSON"),
        ("a.txt", gzip.compress(PROSE.encode() * 9, mtime=0), "is not text"),
        ("a.txt", RUSSIAN.encode("cp1251"), "Save it as UTF-8"),
        ("a.txt", "x" * 200_001, "is larger than"),
        ("a.txt.gz", gzip.compress(b"x" * 200_001, mtime=0), "is larger than"),
        (
            "a.txt.gz",
            gzip.compress(PROSE.encode(), mtime=0)[:40],
            "cannot be read: Compressed file ended",
        ),
        ("a.csv", "text\nYes, and no", "line 2, is not CSV: it has 2 cells"),
        ("a.csv", 'text\n"Never closed\nmore', "is not CSV"),
        ("a.csv", "text,Text\na,b", "the same name"),
        ("a.csv", "No header here\nJust some lines", "unclear which of 'no header here'"),
        ("a.parquet", "PAR1 cut short", "cannot be read .* is complete"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message, read, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 200_000)
    with pytest.raises(ValueError, match=message):
        read(content, name)
