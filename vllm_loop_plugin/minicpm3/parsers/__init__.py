"""MiniCPM3's tool calls and reasoning, for `--tool-call-parser` and `--reasoning-parser`."""

import sys

MINICPM3 = "minicpm3"


def register_parsers() -> None:
    """Only names are registered: a parser's module is imported when a flag asks for it."""
    from vllm.reasoning import ReasoningParserManager  # vLLM's config has imported it

    ReasoningParserManager.register_lazy_module(
        MINICPM3, f"{__name__}.reasoning_parser", "MiniCPM3ReasoningParser"
    )
    # A server imports this registry before it loads plugins. Engines and workers never use it,
    # and would spend seconds importing it.
    if tool_parsers := sys.modules.get("vllm.tool_parsers"):
        tool_parsers.ToolParserManager.register_lazy_module(
            MINICPM3, f"{__name__}.tool_parser", "MiniCPM3ToolParser"
        )
