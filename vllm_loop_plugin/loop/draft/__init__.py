"""The loop as its own draft: the model's first passes propose tokens, and the rest verify them."""

from typing import Any

METHOD = "loop"  # in `--speculative-config`


def method_of(speculation: Any) -> str | None:
    """vLLM keeps the name of a plugin's method in a field of its own."""
    return getattr(speculation, "custom_method", None) or getattr(speculation, "method", None)
