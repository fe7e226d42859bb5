"""MiniCPM3's tool calls and reasoning, for `--tool-call-parser` and `--reasoning-parser`."""

import sys

MINICPM3 = "minicpm3"


def register_parsers() -> None:
    """Registers the parsers lazily: vLLM imports one only when a flag selects it."""
    from vllm.reasoning import ReasoningParserManager  # vLLM's config already imports this

    ReasoningParserManager.register_lazy_module(
        MINICPM3, f"{__name__}.reasoning_parser", "MiniCPM3ReasoningParser"
    )
    # The API server imports this registry before it loads plugins. Engines and workers never use
    # it, and importing it would cost them seconds.
    if tool_parsers := sys.modules.get("vllm.tool_parsers"):
        tool_parsers.ToolParserManager.register_lazy_module(
            MINICPM3, f"{__name__}.tool_parser", "MiniCPM3ToolParser"
        )
