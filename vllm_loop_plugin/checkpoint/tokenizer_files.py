"""A tokenizer's files. transformers names no damaged one, and may load without any."""

import fnmatch
from collections.abc import Iterable
from pathlib import Path

from vllm_loop_plugin.checkpoint.downloads import refuse_unfinished
from vllm_loop_plugin.checkpoint.json_files import read_json_file

_MISTRAL = ("tekken.json", "tokenizer.model.v*")
_VOCABULARIES = ("tokenizer.*", "vocab.*", "*.model", "*.tiktoken", "tokenization_*.py", *_MISTRAL)


def _has_any(files: Iterable[str], patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(file, pattern) for file in files for pattern in patterns)


def check_tokenizer(folder: Path, mode: str = "auto") -> None:
    """Only the files that vLLM reads in this `--tokenizer-mode`."""
    for path in folder.glob("tokenizer.json"):  # often large enough for Git LFS
        refuse_unfinished(path)
    may_be_mistral = _has_any((path.name for path in folder.glob("*")), _MISTRAL)
    if mode != "hf" and (mode != "auto" or may_be_mistral):
        return
    if not read_json_file(folder / "tokenizer.json"):
        read_json_file(folder / "vocab.json")
    if "added_tokens_decoder" not in read_json_file(folder / "tokenizer_config.json"):
        read_json_file(folder / "special_tokens_map.json")
        read_json_file(folder / "added_tokens.json")


def missing_vocabulary(model: str, files: Iterable[str]) -> str | None:
    """A warning, not an error: prompts of token ids need no tokenizer."""
    if _has_any(files, _VOCABULARIES):
        return None
    return (
        f"{model} has no tokenizer.json or other vocabulary, so it cannot read text. Download the "
        "tokenizer's files, or name their folder with --tokenizer."
    )
