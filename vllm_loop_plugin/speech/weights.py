"""Reads a part of a Qwen3-Omni checkpoint, and downloads no shard that holds none of it."""

from collections.abc import Callable, Iterator

import torch
from safetensors import safe_open
from vllm.config import LoadConfig, ModelConfig

from vllm_loop_plugin.checkpoint.headers import read_header
from vllm_loop_plugin.checkpoint.reader import Checkpoint

TEXT_EMBEDDING = "thinker.model.embed_tokens."


def talker_name(stored: str) -> str | None:
    """A Talker tensor's name in the full checkpoint. A Talker-only one may lack the prefix."""
    if stored.startswith(("talker.", TEXT_EMBEDDING)):
        return stored
    return None if stored.startswith(("thinker.", "code2wav.")) else f"talker.{stored}"


def code2wav_name(stored: str) -> str | None:
    return stored.removeprefix("code2wav.") if stored.startswith("code2wav.") else None


def read_part(
    model_config: ModelConfig, load_config: LoadConfig, rename: Callable[[str], str | None]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor under the name that `rename` returns, and skips it for None."""
    stored = Checkpoint.of(model_config, load_config.download_dir)
    for path in map(stored.path, shards_of_part(stored, rename)):
        names = read_header(path)  # This names a damaged file.
        with safe_open(path, framework="pt") as file:
            yield from ((new, file.get_tensor(name)) for name in names if (new := rename(name)))


def shards_of_part(stored: Checkpoint, rename: Callable[[str], str | None]) -> list[str]:
    if not stored.tensors:
        raise ValueError(
            f"{stored.name} has no safetensors files. Check the name, or download it again."
        )
    return sorted({shard for name, shard in stored.tensors.items() if rename(name)})
