"""The folder being written. It has no `config.json` until the rest is checked and in place."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vllm_loop_plugin.checkpoint.headers import PLAIN_DTYPES
from vllm_loop_plugin.checkpoint.reader import CONFIG, INDEX, SINGLE_FILE
from vllm_loop_plugin.tools.folders.private import is_private, shareable

SHARD_BYTES = 1 << 30
# It lies inside the output folder, which may be a mount point.
STAGING = ".vllm-loop-unfinished"


def is_finite(tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether every value is finite, and stays so in `dtype`."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    if tensor.dtype not in PLAIN_DTYPES:  # PyTorch finds no extremes of 8-bit floats
        tensor = tensor.float()
    return bool(torch.stack(tensor.aminmax()).to(dtype).isfinite().all())


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.staging = folder, folder / STAGING / "files"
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
        if name.name == "tokenizer_config.json":
            # Only its top level: further down, such keys may name special tokens.
            stored = json.loads(file.read_bytes())
            if (kept := {k: v for k, v in stored.items() if not is_private(k, v)}) != stored:
                self.write_json(str(name), kept)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not is_finite(tensor):
                raise ValueError(
                    f"Quantizing gave NaN or infinity in {name}, so nothing was written. The "
                    'model\'s values are too large: if config.json has "float16", set "bfloat16".'
                )
        self.add_unchecked(tensors)
        self.end_shard_at(SHARD_BYTES)

    def add_unchecked(self, tensors: Mapping[str, Tensor]) -> None:
        """Holds the tensors until their shard ends."""
        self._waiting |= tensors
        self.tensor_bytes += sum(tensor.nbytes for tensor in tensors.values())

    def end_shard_at(self, size: int) -> None:
        """Writes the tensors that are held, if they have so many bytes."""
        if self._waiting and sum(tensor.nbytes for tensor in self._waiting.values()) >= size:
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
        # One file gets an index too. Without it, vLLM would take an MTP head's file for a shard.
        index = {"metadata": {"total_size": self.tensor_bytes}, "weight_map": files}
        if count:  # or else the weight files were copied, with their own index
            self.write_json(INDEX, index)
        self.write_json(CONFIG, shareable(config))

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        (self.staging / name).write_text(json.dumps(content, indent=2) + "\n")

    def publish(self) -> None:
        """Moves all files into the folder, or none."""
        names = sorted(os.listdir(self.staging), key=lambda name: name == CONFIG)
        try:
            for name in names:
                (self.staging / name).rename(self.folder / name)
        except BaseException:
            for name in reversed(names):
                with contextlib.suppress(OSError):
                    (self.folder / name).rename(self.staging / name)
            raise


@contextlib.contextmanager
def new_output(folder: Path) -> Iterator[Output]:
    """Locks a new or empty folder. After a failure, everything that was created is removed."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a new or empty folder.")
    if found := sorted({path.name for path in folder.glob("*")} - {STAGING, "lost+found"}):
        raise ValueError(f"{folder} is not empty: it has {found[0]}. Name a new or empty folder.")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    output, lock = Output(folder), FileLock(folder / STAGING / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Name another folder.") from None
    try:
        shutil.rmtree(output.staging, ignore_errors=True)  # what a killed run left
        output.staging.mkdir()
        yield output
    finally:
        shutil.rmtree(output.staging, ignore_errors=True)
        lock.release()  # first, since NFS cannot remove a folder that has an open file
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        for path in created:
            with contextlib.suppress(OSError):  # It stays if anything is in it.
                path.rmdir()
