"""A checkpoint to read from: a folder, or a model on the Hub, fetched only as far as needed."""

import codecs
import os
import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.checkpoint.downloads import REMEDY
from vllm_loop_plugin.checkpoint.headers import INDEX, SINGLE_FILE, read_header, read_index
from vllm_loop_plugin.checkpoint.json_files import read_json
from vllm_loop_plugin.tools.quantize.companions import MTP_FILES, SMALL_FILES

CONFIG = "config.json"
_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
DESCRIPTIONS = (CONFIG, INDEX, _PICKLE_INDEX)  # of the old weights, so they are written anew
_OTHER_QUANTIZERS = "*quant*_config.json"
# A tensor's file and its name there or, from a pickle, the tensor mapped into memory.
_Place = tuple[Path, str] | Tensor


class Source:
    def __init__(self, model: str) -> None:
        self.name = model
        self.folder = self._fetch([*DESCRIPTIONS, _OTHER_QUANTIZERS, *SMALL_FILES])
        self.config = self._read_config()

    def _fetch(self, patterns: Sequence[str]) -> Path:
        path = Path(os.path.expanduser(self.name))
        if path.is_dir():
            return path
        if path.exists():
            raise ValueError(f"{self.name} is a file. Name the folder that holds {CONFIG}.")
        try:
            return Path(snapshot_download(self.name, allow_patterns=list(patterns)))
        except Exception as error:  # the Hub's errors share no base class with its HTTP client's
            cause = one_line(error, 400)  # only its later lines say "gated"
            raise ValueError(
                f"{self.name} is no folder, and could not be fetched from the Hub ({cause}). "
                "Check the name; for a gated model, run `hf auth login`."
            ) from None

    def _read_config(self) -> dict[str, Any]:
        path = self.folder / CONFIG
        if not path.is_file():
            raise ValueError(f"{self.name} has no {CONFIG}. Name a model in transformers' format.")
        return read_json(str(path), path.read_bytes().removeprefix(codecs.BOM_UTF8))

    def refuse_quantized(self) -> None:
        text = self.config.get("text_config")
        configs = [self.config, text] if isinstance(text, dict) else [self.config]
        keys = ("quantization_config", "compression_config", "quantization")
        signs = [f"{key} in {CONFIG}" for key in keys if any(each.get(key) for each in configs)]
        signs += [path.name for path in self.folder.glob(_OTHER_QUANTIZERS)]
        if signs:
            raise ValueError(
                f"{self.name} is already quantized: it has {signs[0]}. "
                "Quantize the 16-bit model that it was made from."
            )

    @cached_property
    def weight_files(self) -> list[Path]:
        for index, single in ((INDEX, SINGLE_FILE), (_PICKLE_INDEX, _PICKLE)):
            path = self.folder / index
            is_split = path.is_file()
            names = {*read_index(str(path), path.read_bytes()).values()} if is_split else {single}
            self.folder = self._fetch([*names, *MTP_FILES])
            if is_split or (self.folder / single).is_file():
                return [self.folder / name for name in sorted(names)]
        raise ValueError(
            f"{self.name} has no {SINGLE_FILE}, no {_PICKLE} and no index of either. "
            "Download the weights."
        )

    @cached_property
    def _places(self) -> dict[str, _Place]:
        places: dict[str, _Place] = {}
        for path in self.weight_files:
            if path.suffix == ".bin":
                places |= _read_pickle(path)
            else:
                places |= {name: (path, name) for name in read_header(path)}
        return places

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """From now on each tensor has its new name. One that gets None is dropped."""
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
        """Mapped from the file, which is let go with the tensor."""
        place = self._places[name]
        if isinstance(place, Tensor):
            return place
        path, stored_name = place
        with safe_open(path, framework="pt") as file:
            return file.get_tensor(stored_name)

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weight_files)


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        message = f"{path} is missing, cut short or holds more than tensors. {REMEDY}"
        raise ValueError(message) from None
