"""The names and shapes of a checkpoint's tensors, read without the tensors."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

Shape = tuple[int, ...]


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of the model proper. Empty where the layout is not a standard one."""
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        files = list(folder.glob("*.safetensors"))
        return files if files == [folder / "model.safetensors"] else []
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{index} is no index of tensors ({error!r}). Download it again."
        ) from None


def read_shapes(folder: Path) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, framework="pt") as file:
                names = file.keys()
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except (SafetensorError, OSError) as error:
            raise ValueError(
                f"{path} is missing, cut short or no safetensors file ({error}). Download it "
                "again; in a Git clone, run `git lfs pull`."
            ) from None
    return shapes
