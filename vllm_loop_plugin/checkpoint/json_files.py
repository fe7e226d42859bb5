"""A checkpoint's JSON files. vLLM and transformers read only plain UTF-8, and do not say so."""

import json
from pathlib import Path
from typing import Any

from vllm_loop_plugin.checkpoint.downloads import refuse_lfs_pointer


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


def read_json_file(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return read_json(str(path), path.read_bytes()) if path.is_file() else {}


def check_processors(folder: Path) -> None:
    for pattern in ("*processor_config.json", "chat_template.json"):
        for path in sorted(folder.glob(pattern)):
            read_json(str(path), path.read_bytes())
