"""The checkpoint that another is made from, whose tensors are read one at a time."""

import codecs
import fnmatch
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from vllm_loop_plugin.checkpoint.diagnose import read_json
from vllm_loop_plugin.checkpoint.headers import read_header, read_pickle
from vllm_loop_plugin.checkpoint.reader import CONFIG, INDEX, PICKLE_INDEX, SINGLE_FILE, Checkpoint
from vllm_loop_plugin.loop.export_format import opened
from vllm_loop_plugin.tools.folders.companions import MTP_FILES, SMALL_FILES

DESCRIPTIONS = (CONFIG, INDEX, PICKLE_INDEX)  # These describe the old weights, so none is copied.
_LAYOUTS = ((INDEX, SINGLE_FILE), (PICKLE_INDEX, "pytorch_model.bin"))
# Either a safetensors file and the tensor's name in it, or a memory-mapped tensor of a pickle.
_Place = tuple[Path, str] | Tensor


class Source:
    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name, self.checkpoint = model, Checkpoint(os.path.expanduser(model), revision)
        if CONFIG not in self.checkpoint.files:
            raise ValueError(f"{model} has no {CONFIG}. Name a model in transformers' format.")
        path = self.checkpoint.path(CONFIG)
        stored = read_json(path, path.read_bytes().removeprefix(codecs.BOM_UTF8))
        self.config: dict[str, Any] = opened(stored)
        self.folder = path.parent
        self._download(SMALL_FILES)

    def _download(self, patterns: Sequence[str]) -> None:
        for file in self.checkpoint.files:
            if any(fnmatch.fnmatch(file, pattern) for pattern in patterns):
                self.checkpoint.path(file)

    @property
    def quantization_files(self) -> list[str]:
        """Some quantizers describe their format beside config.json."""
        files = fnmatch.filter(self.checkpoint.files, "*quant*_config.json")
        return [file for file in files if "/" not in file]

    def refuse_quantized(self) -> None:
        text = self.config.get("text_config")
        configs = [self.config, text] if isinstance(text, dict) else [self.config]
        keys = ("quantization_config", "compression_config", "quantization")
        signs = [f"{key} in {CONFIG}" for key in keys if any(each.get(key) for each in configs)]
        signs += self.quantization_files
        if signs:
            raise ValueError(
                f"{self.name} is already quantized: it has {signs[0]}. "
                "Quantize the 16-bit model that it was made from."
            )

    @cached_property
    def weight_files(self) -> list[Path]:
        if not (files := self.checkpoint.weight_files(_LAYOUTS)):
            raise ValueError(
                f"{self.name} has no {SINGLE_FILE}, no pytorch_model.bin and no index of either. "
                "Download the weights."
            )
        self._download(MTP_FILES)
        return list(map(self.checkpoint.path, files))

    @cached_property
    def _places(self) -> dict[str, _Place]:
        places: dict[str, _Place] = {}
        for path in self.weight_files:
            if path.suffix == ".bin":
                places |= read_pickle(path, "cpu")
            else:
                places |= {name: (path, name) for name in read_header(path)}
        return places

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Renames every tensor, and drops those for which `new_name` returns None."""
        old_names: dict[str, str] = {}
        for old in self._places:
            if (new := new_name(old)) and old_names.setdefault(new, old) != old:
                raise ValueError(
                    f"Tensors {old_names[new]} and {old} stand for the same weight. Remove one, "
                    "or save the model again."
                )
        self._places = {new: self._places[old] for new, old in old_names.items()}

    @property
    def names(self) -> Sequence[str]:
        return list(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Tensor:
        """The tensor is memory-mapped. Its file is unmapped when it is freed."""
        place = self._places[name]
        if isinstance(place, Tensor):
            return place
        path, stored_name = place
        with safe_open(path, framework="pt") as file:
            return file.get_tensor(stored_name)

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weight_files)
