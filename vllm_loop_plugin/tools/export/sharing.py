"""Prepares an export for other people: its model card, and configs that hold nothing private."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.folders.source import Source

_PATH_KEY = re.compile(r"(^|_)(path|dir|directory|folder|file|name)$")
_LOCAL_PATH = re.compile(r"/|~|\.\.?/|[A-Za-z]:[\\/]")
_SECRET_KEY = re.compile(r"^token$|(auth|access|hf|hub|api)_(token|key)$|password|secret")


def shareable(content: Any) -> Any:
    """Drops the local paths and the tokens that trainers and quantizers leave in a JSON file."""
    if isinstance(content, list):
        return list(map(shareable, content))
    if isinstance(content, dict):
        return {key: shareable(v) for key, v in content.items() if not _is_private(key, v)}
    return content


def _is_private(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    is_path = key.endswith("name_or_path") or (_PATH_KEY.search(key) and _LOCAL_PATH.match(value))
    return bool(is_path or _SECRET_KEY.search(key))


def model_card(
    source: Source, plan: Plan, is_expanded: bool, flags: Sequence[str], notes: Sequence[str]
) -> str:
    base = None if source.checkpoint.is_local else source.name
    origin = f"[{base}](https://huggingface.co/{base})" if base else "A model"
    metadata = [f"base_model: {json.dumps(base)}"] if base else []
    serve = shlex.join(["vllm", "serve", "THIS_MODEL", *flags])
    if is_expanded:
        metadata += ["library_name: transformers", "tags: [merge, vllm-loop-plugin]"]
        usage = (
            "The layers are copied out and any scales are folded in, so this is an ordinary "
            "checkpoint. It needs no plugin for its plan."
        )
    else:
        metadata += ["library_name: vllm", "tags: [looped, vllm-loop-plugin]"]
        serve = f"pip install vllm-loop-plugin\n{serve}"
        usage = (
            "Each layer's weights are stored once, and vLLM needs vllm-loop-plugin to run the "
            "plan. Other tools refuse this folder. For them, `vllm-loop export THIS_MODEL OUT_DIR "
            "--expand` writes an ordinary checkpoint."
        )
    paragraphs = [
        "\n".join(["---", *metadata, "---"]),
        f"# {base.rpartition('/')[2] if base else 'A model'}, looped",
        f"{origin} whose layers run in this order, with no further training:",
        f"```\n{plan}\n```",
        f"Layers count from 0. As `--plan` takes it, that is `{plan.short_form}`.",
        usage,
        f"```sh\n{serve}\n```",
        *notes,
        "The base model's licence applies.",
    ]
    return "\n\n".join(paragraphs) + "\n"
