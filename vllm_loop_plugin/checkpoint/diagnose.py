"""Says what is wrong with a damaged file. The library that reads one often gives no cause."""

import json
import zipfile
from pathlib import Path
from typing import Any

_LFS_POINTER = b"version https://git-lfs"
DOWNLOAD_AGAIN = "Download it again; in a Git clone, run `git lfs pull`."
MISMATCH_REMEDY = (
    "Check that config.json and --hf-overrides describe these weights, or download them again."
)
NO_VOCABULARY = (
    "{} has no tokenizer.json or other vocabulary, so it cannot read text. Download the "
    "tokenizer's files, or give vLLM their folder with --tokenizer. To send token ids only, pass "
    "--skip-tokenizer-init."
)


def has_vocabulary(tokenizer: Any) -> bool:
    """Without its files, transformers builds a tokenizer of special tokens that drops all text."""
    special = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
    return len(tokenizer.get_vocab().keys() - special) > 1


def refuse_lfs_pointer(name: Path | str, content: bytes) -> None:
    if content.startswith(_LFS_POINTER):
        raise ValueError(f"{name} is a Git LFS pointer. Run `git lfs pull`.")


def refuse_unfinished(path: Path) -> None:
    """Refuses a dead link, a Git LFS pointer, an empty file and a truncated ZIP archive."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}). {DOWNLOAD_AGAIN}") from None
    refuse_lfs_pointer(path, start)
    if not start or (start.startswith(b"PK") and not zipfile.is_zipfile(path)):
        raise ValueError(f"{path} is cut short. {DOWNLOAD_AGAIN}")


def read_json(name: Path | str, content: bytes) -> dict[str, Any]:
    """Accepts only plain UTF-8, as vLLM and transformers do."""
    encoding = json.detect_encoding(content)
    if encoding != "utf-8":
        cause = "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is {encoding}"
        raise ValueError(f"{name} {cause}. Save it as UTF-8 without a byte-order mark.")
    refuse_lfs_pointer(name, content)
    try:
        values = json.loads(content)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        message = f"{name} is not JSON ({error}). Correct it, or download it again."
        raise ValueError(message) from None
    if not isinstance(values, dict):
        raise ValueError(f"{name} holds no JSON object. Download it again.")
    return values
