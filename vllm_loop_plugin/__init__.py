"""Looped models and 4-bit weights for vLLM.

vLLM calls `register` by itself. The plugin's interface is the flags and commands in the
README; the modules of this package are private.
"""

from typing import Any

__version__ = "0.1.0"
__all__ = ["register", "speak"]


def __getattr__(name: str) -> Any:
    if name == "speak":  # imports vLLM
        from vllm_loop_plugin.speech.api.offline import speak

        return speak
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    """vLLM calls this in every process. It is repeatable, imports little and leaves CUDA alone."""
    from vllm_loop_plugin.features import register_all

    register_all()
