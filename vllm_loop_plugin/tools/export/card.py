"""An export's model card."""

import json
import shlex
from collections.abc import Sequence

from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.folders.source import Source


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
