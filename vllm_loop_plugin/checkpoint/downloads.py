"""Files of a folder that did not arrive whole. Their readers would blame the format."""

import zipfile
from pathlib import Path

_LFS_POINTER = b"version https://git-lfs"
REMEDY = "Download it again; in a Git clone, run `git lfs pull`."


def refuse_lfs_pointer(name: Path | str, content: bytes) -> None:
    if content.startswith(_LFS_POINTER):
        raise ValueError(f"{name} is a Git LFS pointer. Run `git lfs pull`.")


def refuse_unfinished(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:  # such as a link to a blob that is gone
        raise ValueError(f"{path} cannot be read ({error.strerror}). {REMEDY}") from None
    refuse_lfs_pointer(path, start)
    if not start or (start.startswith(b"PK") and not zipfile.is_zipfile(path)):
        raise ValueError(f"{path} is cut short. {REMEDY}")


def check_pickles(folder: Path) -> None:
    """vLLM reads them only where there are no safetensors, whose headers show as much."""
    if not any(folder.glob("*.safetensors")):
        for path in sorted(folder.glob("pytorch_model*.bin")):
            refuse_unfinished(path)
