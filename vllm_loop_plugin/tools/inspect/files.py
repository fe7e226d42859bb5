"""Finds faults in a checkpoint's small files, for which vLLM's own errors name no cause."""

import re
from typing import Any

from transformers import PROCESSOR_MAPPING
from vllm.tokenizers import get_tokenizer

from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.checkpoint.diagnose import NO_VOCABULARY, has_vocabulary, refuse_unfinished
from vllm_loop_plugin.checkpoint.reader import CONFIG, Checkpoint

_TOKENIZER_FILE = re.compile(r"[^/]*(token|vocab|tekken)[^/]*\.(json|model)")
_OTHER_FORMAT = (
    "{} is in {}, which the plugin does not serve. Use a checkpoint in safetensors from "
    "transformers or a quantizer for vLLM, such as an AWQ or NVFP4 one."
)


def read_config(stored: Checkpoint) -> dict[str, Any]:
    files = [stored.name] if stored.name.lower().endswith(".gguf") else stored.files
    if any(file.lower().endswith(".gguf") for file in files) and (
        CONFIG not in files or not stored.weight_files()
    ):
        raise ValueError(_OTHER_FORMAT.format(stored.name, "GGUF"))
    config = stored.json(CONFIG) or stored.json("params.json")
    if not config:
        raise ValueError(f"{stored.name} has no {CONFIG}. Name the folder that holds it.")
    if isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= set(mlx):
        raise ValueError(_OTHER_FORMAT.format(stored.name, "MLX's format"))
    return config


def check_tokenizer(stored: Checkpoint, trust_remote_code: bool = False) -> str | None:
    """Raises for a damaged file. Returns a message if the tokenizer is absent or does not load."""
    for file in stored.files:
        if file.endswith("processor_config.json"):
            stored.json(file)
    try:
        options = {"revision": stored.revision, "trust_remote_code": trust_remote_code}
        if has_vocabulary(get_tokenizer(stored.name, **options)):
            return None
    except Exception as error:  # The tokenizers library raises no narrower class.
        for file in filter(_TOKENIZER_FILE.fullmatch, stored.files):
            stored.json(file) if file.endswith(".json") else refuse_unfinished(stored.path(file))
        if "tokenizer_config.json" in stored.files:
            return f"The tokenizer of {stored.name} does not load: {one_line(error, 400)}"
    return NO_VOCABULARY.format(stored.name)


def check_processor(stored: Checkpoint, hf_config: Any) -> None:
    """A multimodal model whose processor is transformers' does not start without its config."""
    has_config = any(file.endswith("processor_config.json") for file in stored.files)
    needs_one = any(kind in PROCESSOR_MAPPING for kind in type(hf_config).__mro__)
    if needs_one and not has_config and "params.json" not in stored.files:
        raise ValueError(
            f"{stored.name} has no preprocessor_config.json to read images with. Download it, or "
            "serve text alone with --language-model-only."
        )
