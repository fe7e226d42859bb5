"""Keeps what trainers and quantizers leave in a config out of a folder that will be shared."""

import re
from typing import Any

_PATH_KEY = re.compile(r"(^|_)(path|dir|directory|folder|file|name)$")
_LOCAL_PATH = re.compile(r"/|~|\.\.?/|[A-Za-z]:[\\/]")
_SECRET_KEY = re.compile(r"^token$|(auth|access|hf|hub|api)_(token|key)$|password|secret")


def shareable(content: Any) -> Any:
    """Drops local paths and access tokens, at any depth."""
    if isinstance(content, list):
        return list(map(shareable, content))
    if isinstance(content, dict):
        return {key: shareable(v) for key, v in content.items() if not is_private(key, v)}
    return content


def is_private(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    is_path = key.endswith("name_or_path") or (_PATH_KEY.search(key) and _LOCAL_PATH.match(value))
    return bool(is_path or _SECRET_KEY.search(key))
