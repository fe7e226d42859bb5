"""A tokenizer's files. transformers names no damaged one, and may load without any."""

import fnmatch
from pathlib import Path

from vllm_loop_plugin.checkpoint.diagnose import read_json_file, refuse_unfinished

_MISTRAL = ("tekken.json", "tokenizer.model.v*")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken", *_MISTRAL)
NO_VOCABULARY = (
    "{} has no tokenizer.json or other vocabulary, so it cannot read text. Download the "
    "tokenizer's files, or give vLLM their folder with --tokenizer. To send token ids only, pass "
    "--skip-tokenizer-init."
)


def _has_any(files: list[str], patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(file, pattern) for file in files for pattern in patterns)


def _files_in(folder: Path) -> list[str]:
    """transformers passes over a link whose file is gone."""
    return [path.name for path in folder.glob("*") if path.is_file()]


def check_tokenizer(folder: Path, mode: str = "auto") -> None:
    """Only the files that vLLM reads in this `--tokenizer-mode`."""
    files = _files_in(folder)
    is_mistral = _has_any(files, _MISTRAL) and _has_any(files, ("consolidated*.safetensors",))
    if mode != "hf" and (mode != "auto" or is_mistral):
        return
    choices = ("tokenizer.json", "vocab.json", "tokenizer.model")
    if vocabulary := next((folder / name for name in choices if name in files), None):
        refuse_unfinished(vocabulary)  # often large enough for Git LFS
        if vocabulary.suffix == ".json":
            read_json_file(vocabulary)
    if "added_tokens_decoder" not in read_json_file(folder / "tokenizer_config.json"):
        read_json_file(folder / "special_tokens_map.json")
        read_json_file(folder / "added_tokens.json")


def has_vocabulary(model: str, hub_files: list[str] | None = None) -> bool:
    return _has_any(_files_in(Path(model)) or hub_files or [], _VOCABULARIES)
