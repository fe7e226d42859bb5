"""A checkpoint's small files and tensor headers, in a folder or on the Hub."""

import fnmatch
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vllm_loop_plugin.checkpoint.headers import _DTYPES
from vllm_loop_plugin.checkpoint.ledger import Shape
from vllm_loop_plugin.checkpoint.reader import INDEX, SAFETENSORS, Checkpoint
from vllm_loop_plugin.checkpoint.tokenizer_files import check_tokenizer


class Header(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * int(bits[0] if bits else 8) // 8


Headers = dict[str, Header]


class Source(Checkpoint):
    @property
    def model(self) -> str:
        return self.name

    def _refuse_gguf(self, files: list[str]) -> None:
        if any(file.lower().endswith(".gguf") for file in files):
            raise ValueError(
                f"{self.model} is in GGUF, which the plugin does not serve. Use a checkpoint in "
                "safetensors, such as an AWQ or NVFP4 one."
            )

    def config(self) -> dict[str, Any]:
        self._refuse_gguf([self.name])
        if stored := self.json("config.json"):
            return stored
        self._refuse_gguf(self.files)
        raise ValueError(f"{self.model} has no config.json. Name the folder that holds it.")

    def require_pickles(self) -> None:
        if not any(file.endswith((".bin", ".pt")) for file in self.files):
            self._refuse_gguf(self.files)
            raise ValueError(f"{self.model} has no safetensors or .bin files. Download them.")

    def shards(self, skips: Callable[[str], bool] | None) -> list[str]:
        if index := self.index(INDEX):
            return sorted({file for name, file in index.items() if not (skips and skips(name))})
        return sorted(set(self.tensors.values())) or self.weight_files([SAFETENSORS])

    def check_files_without_headers(self) -> None:
        if self.is_local:
            check_tokenizer(Path(self.name))
            for file in fnmatch.filter(self.files, "*processor_config.json"):
                self.json(file)
            self.headers(file for file in self.weight_files() if file.endswith(".bin"))

    def typed_headers(self, files: list[str]) -> Headers:
        names = {dtype: name for name, dtype in _DTYPES.items()}
        return {n: Header(names[t.dtype], tuple(t.shape)) for n, t in self.headers(files).items()}
