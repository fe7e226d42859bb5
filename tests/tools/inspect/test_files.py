"""`inspect` names a damaged tokenizer file, and the start refuses a missing vocabulary."""

import json

import pytest
from vllm.config import ModelConfig
from vllm.tokenizers import get_tokenizer

import vllm_loop_plugin
from tests.cli.test_inspect import LFS_POINTER
from tests.support import families, published
from tests.support.configs import engine_config
from vllm_loop_plugin.tools.inspect.report import inspect_model

LOOPED = {"loop_settings": {"start": 1, "end": 4, "eval_count": 2}}
FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
DAMAGES = {
    "is not JSON": lambda text: text.encode()[:-2],
    "starts with a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "is utf-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture
def folder(tmp_path):
    vllm_loop_plugin.register()
    families.write_model("qwen3", tmp_path)
    return tmp_path


def configure(folder, **args):
    return ModelConfig(str(folder), hf_overrides=dict(LOOPED), **args)


def inspect(folder):
    return inspect_model(str(folder), dict(LOOPED), None, None)


@pytest.mark.parametrize("cause", DAMAGES)
@pytest.mark.parametrize("file", FILES)
def test_a_file_that_vllm_cannot_read_is_named(file, cause, folder):
    path = folder / file
    path.write_bytes(DAMAGES[cause](path.read_text() if path.exists() else "{ }"))
    with pytest.raises((json.JSONDecodeError, UnicodeDecodeError)):
        get_tokenizer(str(folder))
    (problem,) = inspect(folder).problems
    assert f"{file} {cause}" in problem


def test_files_that_vllm_does_not_read_stop_nothing(folder):
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"added_tokens_decoder": {}}))
    for file in ("special_tokens_map.json", "added_tokens.json", "vocab.json"):
        (folder / file).write_text("{")
    assert get_tokenizer(str(folder)).encode("text")
    assert configure(folder).architectures == ["Qwen3ForCausalLM", "LoopedForCausalLM"]
    assert inspect(folder).problems == []


def test_a_draft_skips_the_tokenizer_with_its_target(tmp_path):
    published.nvfp4_w4a16(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    draft = {"method": "mtp", "num_speculative_tokens": 1}
    config = engine_config(tmp_path, skip_tokenizer_init=True, speculative_config=draft)
    assert config.speculative_config.draft_model_config.architectures[0] == "SenseNovaLoopMTP"


def test_sentencepieces_file_counts_where_it_is_the_only_vocabulary(folder):
    (folder / "tokenizer.model").write_bytes(LFS_POINTER)
    assert inspect(folder).problems == []
    (folder / "tokenizer.json").unlink()
    assert "tokenizer.model is a Git LFS pointer" in inspect(folder).problems[0]


@pytest.mark.parametrize("left", ["tokenizer.json.part", "tokenization_qwen.py", "a dead link"])
def test_no_vocabulary_is_refused(left, folder):
    (folder / "tokenizer.json").unlink()
    if left == "a dead link":
        (folder / "tokenizer.json").symlink_to("gone")
    else:
        (folder / left).touch()
    assert get_tokenizer(str(folder)).encode("text") == []
    with pytest.raises(ValueError, match=r"has no tokenizer\.json.*--skip-tokenizer-init"):
        configure(folder)
    (problem,) = inspect(folder).problems
    assert "has no tokenizer.json" in problem
    assert configure(folder, skip_tokenizer_init=True).architectures[-1].startswith("Looped")
    assert ModelConfig(str(folder)).architectures == ["Qwen3ForCausalLM"]  # not ours


def test_a_vocabulary_in_files_that_we_do_not_know_is_taken(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    assert configure(folder).architectures[-1].startswith("Looped")
