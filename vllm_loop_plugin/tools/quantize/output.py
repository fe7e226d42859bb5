"""The folder being written. It has no `config.json` until the rest is checked and on disk."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vllm_loop_plugin.checkpoint.reader import CONFIG, INDEX, SINGLE_FILE
from vllm_loop_plugin.tools.quantize.inventory import is_finite

SHARD_BYTES = 1 << 30
# Inside the folder, which may be a mount point. The next run clears what a killed one left.
STAGING = ".vllm-loop-unfinished"


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.staging = folder, folder / STAGING
        self._waiting: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self.tensor_bytes = 0

    def require_space(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if free < size:
            raise ValueError(
                f"{self.folder} has room for {free / 1e6:,.1f} MB, but the checkpoint needs about "
                f"{size / 1e6:,.1f} MB. Free some space, or choose another folder."
            )

    def copy(self, file: Path, name: Path) -> None:
        (self.staging / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, self.staging / name)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not is_finite(tensor):
                raise ValueError(
                    f"Quantizing gave NaN or infinity in {name}, so nothing was written. The "
                    'model\'s values are too large: if config.json has "float16", set "bfloat16".'
                )
        self._waiting |= tensors
        self.tensor_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= SHARD_BYTES:
            self._write_shard()

    def _write_shard(self) -> None:
        path = self.staging / f"{len(self._shards)}.shard"
        try:
            save_file(self._waiting, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(self.staging.stat().st_mode & 0o666)  # safetensors ignores the umask
        self._shards.append(list(self._waiting))
        self._waiting = {}

    def finish(self, config: dict[str, Any]) -> None:
        """Completes the checkpoint in `staging`, where it can be read and checked."""
        if self._waiting:
            self._write_shard()
        count = len(self._shards)
        files: dict[str, str] = {}
        for shard, tensors in enumerate(self._shards):
            name = f"model-{shard + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            (self.staging / f"{shard}.shard").rename(self.staging / name)
            files |= dict.fromkeys(tensors, name)
        # Also for one file: without an index, vLLM would take an MTP head's file for a shard.
        index = {"metadata": {"total_size": self.tensor_bytes}, "weight_map": files}
        for name, content in {INDEX: index, CONFIG: config}.items():
            (self.staging / name).write_text(json.dumps(content, indent=2) + "\n")

    def publish(self) -> None:
        for path in self.staging.rglob("*"):
            _sync(path)
        self._move_out(sorted(set(os.listdir(self.staging)) - {CONFIG}))

    def _move_out(self, names: list[str]) -> None:
        """These files and then the config, or else none."""
        try:
            for batch in (names, [CONFIG]):
                for name in batch:
                    (self.staging / name).rename(self.folder / name)
                _sync(self.folder)
        except BaseException:
            for name in (CONFIG, *names):
                with contextlib.suppress(OSError):
                    (self.folder / name).rename(self.staging / name)
            raise


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some file systems cannot sync a folder
                raise


def refuse_used_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a new or empty folder.")
    found = sorted(set(os.listdir(folder) if folder.exists() else ()) - {STAGING, "lost+found"})
    if found:
        raise ValueError(f"{folder} is not empty: it has {found[0]}. Name a new or empty folder.")


@contextlib.contextmanager
def new_output(folder: Path) -> Iterator[Output]:
    """After a failure, whatever was made is removed."""
    refuse_used_folder(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is writing to {folder}. Name another folder.") from None
        except OSError:  # a network file system without locks
            pass
        try:
            shutil.rmtree(folder / STAGING, ignore_errors=True)
            (folder / STAGING).mkdir()
            yield Output(folder)
        finally:
            shutil.rmtree(folder / STAGING, ignore_errors=True)
            for path in made:
                with contextlib.suppress(OSError):  # it stays if anything is in it
                    path.rmdir()
