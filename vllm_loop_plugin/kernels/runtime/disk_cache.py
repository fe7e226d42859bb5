"""Results that are kept between starts, under vLLM's cache root. Processes may share them."""

import contextlib
import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path

from vllm import envs

from vllm_loop_plugin.base.compat import get_logger

logger = get_logger(__name__)


def cached(kind: str, name: str, key: object, compute: Callable[[], bytes]) -> bytes:
    """The bytes for `repr(key)`. An entry starts with its checksum: a damaged one is replaced."""
    folder = Path(envs.VLLM_CACHE_ROOT, "vllm_loop_plugin", kind)
    entry = folder / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()}"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    result, temporary = compute(), folder / f"{uuid.uuid4()}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(hashlib.sha256(result).digest() + result)
        temporary.replace(entry)  # atomic, so that no reader sees half of a file
    except OSError as error:
        message = "Each start will be slow: %s is not writable (%s). Set VLLM_CACHE_ROOT."
        logger.warning_once(message, str(folder), error.strerror)
        with contextlib.suppress(OSError):
            temporary.unlink()
    return result
