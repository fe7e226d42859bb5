"""Builds the messages of a stream."""

from collections.abc import Sequence

from vllm.entrypoints.generate.base.protocol import DeltaMessage, DeltaToolCall


def delta_message(
    reasoning: str, content: str, tool_calls: Sequence[DeltaToolCall] = ()
) -> DeltaMessage | None:
    """vLLM sends every field that was set, and no chunk at all for None."""
    fields = {"reasoning": reasoning, "content": content, "tool_calls": list(tool_calls)}
    fields = {name: value for name, value in fields.items() if value}
    return DeltaMessage(**fields) if fields else None
