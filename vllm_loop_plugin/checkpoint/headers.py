"""The names and shapes of a checkpoint's tensors, read without the tensors."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from vllm_loop_plugin.checkpoint.downloads import REMEDY

Shape = tuple[int, ...]

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def read_index(name: str, content: bytes) -> dict[str, str]:
    """The file of each tensor."""
    try:
        return {tensor: str(file) for tensor, file in json.loads(content)["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{name} is no index of tensors ({error!r}). Download it again.") from None


def read_typed_header(path: Path) -> dict[str, tuple[str, Shape]]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            tensors = {name: file.get_slice(name) for name in names}
            return {name: (t.get_dtype(), tuple(t.get_shape())) for name, t in tensors.items()}
    except (SafetensorError, OSError) as error:
        raise ValueError(
            f"{path} is missing, cut short or no safetensors file ({error}). {REMEDY}"
        ) from None


def read_header(path: Path) -> dict[str, Shape]:
    return {name: shape for name, (_, shape) in read_typed_header(path).items()}


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of the model proper. Empty where the layout is not a standard one."""
    index = folder / INDEX
    if not index.is_file():
        files = list(folder.glob("*.safetensors"))
        return files if files == [folder / SINGLE_FILE] else []
    names = set(read_index(str(index), index.read_bytes()).values())
    return [folder / name for name in sorted(names)]


def places_of_mtp_head(files: Iterable[str], indexed: Iterable[str]) -> Iterator[list[str]]:
    """Where a head that is not in the index may be: the files in `mtp/`, then those beside it."""
    others = sorted(file for file in set(files) - set(indexed) if file.endswith(".safetensors"))
    for folder in ("mtp", ""):
        yield [file for file in others if file.rpartition("/")[0] == folder]


def read_shapes(folder: Path) -> dict[str, Shape]:
    headers = map(read_header, weight_files(folder))
    return {name: shape for header in headers for name, shape in header.items()}
