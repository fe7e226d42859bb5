"""A checkpoint's JSON files. vLLM and transformers read only plain UTF-8, and do not say so."""

import json
from pathlib import Path
from typing import Any

from vllm_loop_plugin.checkpoint.downloads import refuse_lfs_pointer

_COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("*processor_config.json", "chat_template.json"),
)


def read_json(name: str, content: bytes) -> dict[str, Any]:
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
        raise ValueError(
            f"{name} is not JSON ({error}). Correct it, or download it again."
        ) from None
    if not isinstance(values, dict):
        raise ValueError(f"{name} holds no JSON object. Download it again.")
    return values


def check_companions(folder: Path) -> None:
    """The files of the tokenizer and the processors, without which no engine starts."""
    vocabulary = () if (folder / "tokenizer.json").exists() else ("vocab.json",)
    for pattern in (*_COMPANIONS, *vocabulary):
        for path in sorted(folder.glob(pattern)):
            read_json(str(path), path.read_bytes())
