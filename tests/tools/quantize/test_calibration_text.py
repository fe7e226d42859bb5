"""From documents to windows of tokens."""

import pytest
import transformers as hf

from tests.support import families
from tests.support.sensenova_checkpoint import write_processor
from vllm_loop_plugin.tools.quantize.calibration import windows
from vllm_loop_plugin.tools.quantize.calibration.built_in import built_in
from vllm_loop_plugin.tools.quantize.calibration.windows import load_tokenizer, make_windows
from vllm_loop_plugin.tools.text.chats import Chat

CONFIG = hf.LlamaConfig(**families.SIZES)
MESSAGES = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
CHAT = Chat(MESSAGES)


@pytest.fixture
def tokenizer(tmp_path):
    write_processor(families.MODELS["qwen3_5"][1]["vision_config"], tmp_path)
    return load_tokenizer(tmp_path, CONFIG)


def test_chats_go_through_the_template(tokenizer):
    (window,) = make_windows([CHAT] * 10, tokenizer, CONFIG)
    turns = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nBecause.<|im_end|>\n"
    assert tokenizer.decode(window) == turns * 10
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"template refuses .*roles must alternate"):
        make_windows([CHAT] * 10, tokenizer, CONFIG)
    tokenizer.chat_template = None
    assert tokenizer.decode(make_windows([CHAT] * 20, tokenizer, CONFIG)[0]).count("Why?\n\n") == 20


def test_a_role_that_the_template_would_drop_is_refused(tokenizer):
    chats = [Chat([*MESSAGES, {"role": "critic", "content": "Is it?"}])] * 20
    assert "critic\nIs it?" in tokenizer.decode(make_windows(chats, tokenizer, CONFIG)[0])
    tokenizer.chat_template = "{% for m in messages if m.role != 'critic' %}{{ m }}{% endfor %}"
    with pytest.raises(ValueError, match=r"drops the message .*critic"):
        make_windows(chats, tokenizer, CONFIG)


@pytest.mark.parametrize("template", [None, "{{ tools }}{{ messages }}"])
def test_tools_calls_and_thoughts_are_calibrated_on(template, tokenizer):
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hmm.", "tool_calls": ["go"]}
    tokenizer.chat_template = template
    chats = [Chat([reply], [{"name": "ferry"}])] * 20
    text = tokenizer.decode(make_windows(chats, tokenizer, CONFIG)[0])
    assert all(part in text for part in ("ferry", "Hmm.", "go"))


def test_half_a_surrogate_pair_is_replaced(tokenizer):
    assert "half ?" in tokenizer.decode(make_windows(["half \ud83d"] * 40, tokenizer, CONFIG)[0])


def test_each_window_starts_with_the_models_first_token(tokenizer):
    tokenizer.bos_token = "<|endoftext|>"
    assert 256 not in make_windows(["a" * 2000], tokenizer, CONFIG)
    tokenizer.add_bos_token = True
    assert make_windows(["a" * 2000], tokenizer, CONFIG)[:, 0].tolist() == [256] * 4


def test_a_long_file_is_sampled_from_all_over(tokenizer):
    sample = make_windows(["a" * 500_000 + "b" * 500_000], tokenizer, CONFIG)
    assert sample.shape == (windows.MAX_TOKENS // windows.WINDOW, windows.WINDOW)
    assert {"a", "b"} <= set(tokenizer.decode(sample.flatten()))


def test_the_held_out_text_shares_no_phrase_with_the_calibration_text():
    def phrases(name):
        words = " ".join(map(str, built_in(name))).split()
        return {tuple(words[i : i + 7]) for i in range(len(words) - 7)}

    assert len(phrases("held_out")) > 500
    assert not phrases("held_out") & phrases("calibration")
