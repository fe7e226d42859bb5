"""Reads a part of a Qwen3-Omni checkpoint, and downloads no shard that holds none of it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open

from vllm_loop_plugin.checkpoint.headers import read_header

if TYPE_CHECKING:  # `inspect` uses the names below without vLLM
    from vllm.config import LoadConfig, ModelConfig

TEXT_EMBEDDING = "thinker.model.embed_tokens."


def talker_name(stored: str) -> str | None:
    """A Talker tensor's name in the full checkpoint. A Talker-only one may lack the prefix."""
    if stored.startswith(("talker.", TEXT_EMBEDDING)):
        return stored
    return None if stored.startswith(("thinker.", "code2wav.")) else f"talker.{stored}"


def code2wav_name(stored: str) -> str | None:
    return stored.removeprefix("code2wav.") if stored.startswith("code2wav.") else None


def read_part(
    model_config: "ModelConfig", load_config: "LoadConfig", rename: Callable[[str], str | None]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that `rename` gives a name."""
    from vllm.transformers_utils import repo_utils

    from vllm_loop_plugin.checkpoint.stored import StoredCheckpoint

    model, revision = model_config.model, model_config.revision
    stored = StoredCheckpoint(model, revision).tensors
    if not stored:
        raise ValueError(f"{model} has no safetensors files. Check the name, or download it again.")
    for shard in sorted({shard for name, shard in stored.items() if rename(name)}):
        path = Path(model, shard)
        if not Path(model).is_dir():
            cache = load_config.download_dir
            download = repo_utils.hf_api().hf_hub_download
            path = Path(download(model, shard, revision=revision, cache_dir=cache))
        names = read_header(path)
        with safe_open(path, framework="pt") as file:
            for name in names:
                if renamed := rename(name):
                    yield renamed, file.get_tensor(name)
