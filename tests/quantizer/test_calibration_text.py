import gzip
import json

import pytest
import transformers as hf

from tests.support import families
from tests.support.sensenova_checkpoint import write_processor
from vllm_loop_plugin.quantizer import documents, windows
from vllm_loop_plugin.quantizer.documents import built_in, read_documents
from vllm_loop_plugin.quantizer.windows import load_tokenizer, make_windows

CONFIG = hf.LlamaConfig(**families.SIZES)
PROSE = "Le café était fermé, et nous sommes rentrés à la maison.\nIl était tard. 很晚了 👨‍🎨"
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
SHARE_GPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]
PARTS = [{"type": "image"}, {"type": "text", "text": "Why?"}]


def read(tmp_path, content, name="file.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_documents(tmp_path / name)


@pytest.fixture
def tokenizer(tmp_path):
    write_processor(families.MODELS["qwen3_5"][1]["vision_config"], tmp_path)
    return load_tokenizer(tmp_path, CONFIG)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    assert read(tmp_path, PROSE.replace("\n", newline).encode(encoding), "a.txt") == [PROSE]
    line = json.dumps({"text": PROSE}, ensure_ascii=False) + 2 * newline
    assert read(tmp_path, (2 * line).encode(encoding), "no-suffix") == [PROSE, PROSE]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("a", "a"),
        ({"id": 1, "Text": "a\u2028b"}, "a\u2028b"),
        ({"text": "half \ud83d"}, "half ?"),
        ({"text": None}, ""),
        ({"text": "a", "messages": []}, "a"),
        ({"text": "", "prompt": "Why?", "response": "", "output": "Because."}, CHAT),
        ({"messages": []}, ""),
        ({"prompt": "", "completion": "a"}, "a"),
        (CHAT, CHAT),
        ({"messages": CHAT}, CHAT),
        ({"messages": [{"role": "user", "content": PARTS}]}, CHAT[:1]),
        ({"conversations": SHARE_GPT}, CHAT),
        ({"prompt": "Why?", "completion": "Because."}, CHAT),
        ({"instruction": "Why?", "input": "", "output": "Because."}, CHAT),
    ],
)
def test_records_as_lines_and_as_an_array(record, expected, tmp_path):
    assert read(tmp_path, f"{json.dumps(record)}\n" * 2) == [expected] * 2
    assert read(tmp_path, json.dumps([record] * 2, indent=2), "a.json") == [expected] * 2


def test_prose_may_begin_with_a_bracket(tmp_path):
    assert read(tmp_path, "[1] See {a}.", "a.txt") == ["[1] See {a}."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": "b', "line 3, is not JSON"),
        ('{"text": "a"}\n{"body": "b"}', "line 2: .*'body'.* holds no text"),
        ('{"text": [1, 2]}', "line 1: .* holds no text"),
        ('{"messages": [{"role": "user"}]}', "has no content"),
        pytest.param("[" * 100_000, "is not JSON", id="deep"),
        pytest.param(gzip.compress(PROSE.encode() * 9, mtime=0), "is not text", id="gzip"),
        pytest.param(PROSE.encode("cp1252", "ignore"), "byte 6.* Save it as UTF-8", id="cp1252"),
        pytest.param("x" * 200_001, "is larger than", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_FILE_BYTES", 200_000)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_chats_go_through_the_template(tokenizer):
    (window,) = make_windows([CHAT] * 10, tokenizer, CONFIG)
    turns = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nBecause.<|im_end|>\n"
    assert tokenizer.decode(window) == turns * 10
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"template refuses .*roles must alternate"):
        make_windows([CHAT] * 10, tokenizer, CONFIG)
    tokenizer.chat_template = None
    assert tokenizer.decode(make_windows([CHAT] * 20, tokenizer, CONFIG)[0]).count("Why?\n\n") == 20


def test_each_window_starts_with_the_models_first_token(tokenizer):
    tokenizer.bos_token = "<|endoftext|>"
    assert 256 not in make_windows(["a" * 2000], tokenizer, CONFIG)
    tokenizer.add_bos_token = True
    assert make_windows(["a" * 2000], tokenizer, CONFIG)[:, 0].tolist() == [256] * 4


def test_a_long_file_is_sampled_from_all_over(tokenizer):
    sample = make_windows(["a" * 500_000 + "b" * 500_000], tokenizer, CONFIG)
    assert sample.shape == (windows.MOST_TOKENS // windows.WINDOW, windows.WINDOW)
    assert {"a", "b"} <= set(tokenizer.decode(sample.flatten()))


def test_the_held_out_text_shares_no_phrase_with_the_calibration_text():
    def phrases(name):
        words = " ".join(map(str, built_in(name))).split()
        return {tuple(words[i : i + 7]) for i in range(len(words) - 7)}

    assert len(phrases("held_out")) > 500
    assert not phrases("held_out") & phrases("calibration")
