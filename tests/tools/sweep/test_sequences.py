"""Which tokens of a text a sweep scores, and with what before them."""

import json

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support import SMOLLM
from tests.support.sensenova_checkpoint import CHAT_TEMPLATE, byte_tokenizer
from vllm_loop_plugin.tools.sweep import sequences
from vllm_loop_plugin.tools.sweep.sequences import Window, in_batches, make_windows
from vllm_loop_plugin.tools.text.chats import Chat
from vllm_loop_plugin.tools.text.documents import read_documents


def tokenizer_with(template=None):
    """It starts a text with BOS, and has one token for a full stop and the blank line after it."""
    plain = byte_tokenizer()
    plain.add_tokens([".\n\n"])
    options = {"bos_token": "<s>", "add_bos_token": True, "chat_template": template}
    return PreTrainedTokenizerFast(tokenizer_object=plain, **options)


def chat(*turns):
    return Chat([{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)])


def read(documents, length=4096, sample_size=None, template=None):
    """The text of each window, and its part that is scored."""
    tokenizer = tokenizer_with(template)
    return [
        (tokenizer.decode(tokens), tokenizer.decode([tokens[place] for place in scored]))
        for tokens, scored in make_windows(documents, tokenizer, length, sample_size)
    ]


def test_a_text_that_fits_is_one_sequence_as_the_tokenizer_encodes_it():
    text, tokenizer = "word " * 3000, tokenizer_with()
    tokens = tokenizer.encode(text)
    assert tokens[0] == tokenizer.bos_token_id
    assert make_windows([text], tokenizer, len(tokens)) == [(tokens, list(range(1, len(tokens))))]


def test_a_longer_text_is_cut_and_loses_no_token():
    assert read(["abcdefghij"], 5) == [("<s>abcd", "abcd"), ("<s>efgh", "efgh"), ("<s>ij", "ij")]


@pytest.mark.parametrize("template", [None, CHAT_TEMPLATE])
def test_only_replies_are_scored(template):
    chats = [chat("Say one", "one"), chat("no reply"), chat("q", ""), chat("q", "two", "q", "end.")]
    assert [scored for _, scored in read(chats, template=template)] == ["one", "twoend."]


@pytest.mark.hub
def test_the_blank_line_before_a_reply_is_not_scored():
    """This tokenizer has one token for it at the end of a text, and two before a word."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = None
    windows = make_windows([chat("Italy's capital?", "Rome")] * 8, tokenizer, 4096)
    assert {tokenizer.decode([w.tokens[n] for n in w.scored]) for w in windows} == {"Rome"}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("Q", "an example", "Q").messages, "completion": "the answer"},
        {"instruction": "Q", "input": "", "output": "the answer", "text": "Q: Q. A: the answer"},
    ],
)
def test_only_a_records_completion_is_scored(record, tmp_path):
    (path := tmp_path / "task.jsonl").write_text(json.dumps(record))
    documents, _ = read_documents(str(path), prefers_pairs=True)
    assert [scored for _, scored in read(documents)] == ["the answer"]


def test_a_template_brings_its_own_special_tokens():
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    assert read([chat("Q", "an answer")], template=template) == [("<s>[Q][an answer", "an answer")]


def test_prompts_are_scored_if_none_has_a_reply():
    assert [scored for _, scored in read([chat("first"), chat("second")])] == ["first", "second"]


def test_a_long_prompt_loses_its_start():
    assert read([chat("abcdefghijk", "12345678")], 13) == [("<s>jk\n\n12345678", "12345678")]


def test_a_sample_has_so_many_tokens_from_all_over():
    windows = read([f"{number:04}" for number in range(1000)], sample_size=102)
    assert [len(scored) for _, scored in windows] == [4] * 20 + [1]
    assert max(scored for _, scored in windows[:-1]) > "0500"


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        (["short"], "has 5 tokens to score"),
        ([""], "has 0 tokens to score"),
        (["x" * 60] * 2, "more than 100 tokens"),
        ([chat("x" * 2000, "a long answer")], "more than 100 tokens"),
        ([chat(*"x" * 600)], "more than 512 messages"),
    ],
)
def test_limits(documents, cause, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_TOKENS", 100)
    with pytest.raises(ValueError, match=cause):
        read(documents)


def test_batches_keep_to_both_limits():
    windows = [Window([0] * size, [1]) for size in (6, 4, 7, 2, 2, 2, 2, 2)]
    sizes = [[len(window.tokens) for window in batch] for batch in in_batches(windows, 10, 3)]
    assert sizes == [[6, 4], [7, 2], [2, 2, 2], [2]]
