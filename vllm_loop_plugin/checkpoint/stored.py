"""What a checkpoint holds, found without downloading its weights: in a folder or on the Hub."""

import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from vllm.transformers_utils import repo_utils
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_loop_plugin.checkpoint.downloads import check_pickles
from vllm_loop_plugin.checkpoint.headers import INDEX, SINGLE_FILE, read_header, read_index


@dataclass(frozen=True)
class StoredCheckpoint:
    model: str
    revision: str | None

    @cached_property
    def files(self) -> list[str]:
        return sorted(repo_utils.list_filtered_repo_files(self.model, ["*"], self.revision))

    @cached_property
    def tensors(self) -> dict[str, str]:
        """The file of each tensor that vLLM would load. Empty for other layouts."""
        index = repo_utils.get_hf_file_bytes(INDEX, self.model, self.revision)
        if index is not None:
            return read_index(f"{self.model}/{INDEX}", index)
        if Path(self.model).is_dir():
            return self.tensors_in([SINGLE_FILE] if Path(self.model, SINGLE_FILE).exists() else [])
        names = get_safetensors_params_metadata(self.model, revision=self.revision)
        return dict.fromkeys(names, SINGLE_FILE)

    @cached_property
    def pickled_tensors(self) -> list[str]:
        """The names in a folder's `pytorch_model*.bin`. On the Hub they show only while loading."""
        folder = Path(self.model)
        check_pickles(folder)
        return [
            name
            for path in sorted(folder.glob("pytorch_model*.bin"))
            if zipfile.is_zipfile(path) and not any(folder.glob("*.safetensors"))
            for name in torch.load(path, map_location="meta", mmap=True, weights_only=True)
        ]

    def tensors_in(self, files: list[str]) -> dict[str, str]:
        return {name: file for file in files for name in self._names_in(file)}

    def _names_in(self, file: str) -> list[str]:
        path = repo_utils.try_get_local_file(self.model, file, self.revision)
        if isinstance(path, Path):
            return list(read_header(path))
        api = repo_utils.hf_api()
        header = api.parse_safetensors_file_metadata(self.model, file, revision=self.revision)
        return list(header.tensors)
