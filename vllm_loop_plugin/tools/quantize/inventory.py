"""Checks the original's tensors, so that `quantize` never writes what vLLM cannot load."""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from vllm_loop_plugin.checkpoint.headers import PLAIN_DTYPES
from vllm_loop_plugin.tools.folders.output import is_finite
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.quantize.architecture import Architecture

_MISMATCH = "Check that config.json describes these weights, or download them again."


def use_published_names(source: Source, architecture: Architecture) -> None:
    names = architecture.names
    source.rename(names.published)
    # Of two tied tensors, a writer may keep either.
    if architecture.ties_head and names.embedding not in source:
        source.rename(lambda name: names.embedding if name == names.head else name)


def read_checked(source: Source, name: str, shape: torch.Size) -> Tensor:
    if name not in source:
        raise ValueError(f"The checkpoint lacks {name}. {_MISMATCH}")
    tensor = source[name]
    if tensor.dtype not in PLAIN_DTYPES:
        raise ValueError(
            f"Tensor {name} is {tensor.dtype}, so the model is already quantized. "
            "Quantize the 16-bit model that it was made from."
        )
    if tensor.shape != shape:
        raise ValueError(
            f"Tensor {name} has shape {list(tensor.shape)}, but the config needs "
            f"{list(shape)}. {_MISMATCH}"
        )
    return tensor


def lacks_tower(source: Source, architecture: Architecture) -> bool:
    """Whether the config has a vision tower and the weights have none, as after tuning on text."""
    towers = architecture.names.towers
    return bool(towers) and not any(name.startswith(towers) for name in source.names)


def check_beside_decoder(
    source: Source, architecture: Architecture, in_decoder: Collection[str]
) -> None:
    """A tower is whole or absent, and no tensor is left that vLLM has no place for."""
    tower = {} if lacks_tower(source, architecture) else architecture.tower_shapes()
    for name, shape in tower.items():
        read_checked(source, name, shape)
    unused = (
        *architecture.names.unused,
        *map(architecture.names.prefix, architecture.unused_modules),
    )
    for name in source.names:
        if name not in in_decoder and name not in tower and not name.startswith(unused):
            raise ValueError(f"Tensor {name} is unexpected. {_MISMATCH}")


def check_values(source: Source, copied: Collection[Path], dtype: torch.dtype) -> None:
    """Reads every weight once, also those in files that are only copied."""

    def check(name: str, tensor: Tensor) -> None:
        if is_finite(tensor, dtype):
            return
        if is_finite(tensor):
            raise ValueError(
                f'Tensor {name} does not fit {dtype}. Set the dtype in config.json to "bfloat16".'
            )
        raise ValueError(
            f"Tensor {name} holds NaN or infinity. Download the model again, or use a checkpoint "
            "from before its training diverged."
        )

    for name in source.names:
        check(name, source[name])
    for file in (file for file in copied if file.suffix == ".safetensors"):
        for name, tensor in load_file(file).items():
            check(name, tensor)
