"""A checkpoint's small files and tensor headers, in a folder or on the Hub."""

import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from vllm_loop_plugin.checkpoint.downloads import check_pickles
from vllm_loop_plugin.checkpoint.headers import INDEX, Shape, read_index, read_typed_header
from vllm_loop_plugin.checkpoint.json_files import check_processors, read_json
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


class Source:
    def __init__(self, model: str) -> None:
        self.model, self._folder = model, Path(model)
        if not self._folder.is_dir():
            self._refuse_gguf([model])
            if self._folder.exists():
                raise ValueError(f"{model} is a file. Name the folder that holds config.json.")
            self._find_on_the_hub()
        if self._folder.is_dir():
            patterns = ("*", "mtp/*", "*/*.gguf")
            found = {path for pattern in patterns for path in self._folder.glob(pattern)}
            self.files = sorted(path.relative_to(self._folder).as_posix() for path in found)

    def _refuse_gguf(self, files: list[str]) -> None:
        if any(file.lower().endswith(".gguf") for file in files):
            raise ValueError(
                f"{self.model} is in GGUF, which the plugin does not serve. Use a checkpoint in "
                "safetensors, such as an AWQ or NVFP4 one."
            )

    def _find_on_the_hub(self) -> None:
        import huggingface_hub as hub

        try:
            if hub.is_offline_mode():
                self._folder = Path(hub.snapshot_download(self.model, allow_patterns="config.json"))
            else:
                self.files = sorted(hub.list_repo_files(self.model))
        except Exception as error:  # the client's own, and those of its HTTP library
            cause = str(error).strip().partition("\n")[0][:200]
            raise ValueError(
                f"{self.model} is no folder, and the Hub does not give it ({cause}). Check the "
                "name, the connection and, for a gated model, HF_TOKEN."
            ) from None

    def _read(self, file: str) -> bytes:
        if self._folder.is_dir():
            return (self._folder / file).read_bytes()
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.model, file)).read_bytes()

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json(f"{self.model}/{file}", self._read(file)) if file in self.files else {}

    def config(self) -> dict[str, Any]:
        if stored := self.json("config.json"):
            return stored
        self._refuse_gguf(self.files)
        raise ValueError(f"{self.model} has no config.json. Name the folder that holds it.")

    def require_pickles(self) -> None:
        if not any(file.endswith((".bin", ".pt")) for file in self.files):
            self._refuse_gguf(self.files)
            raise ValueError(f"{self.model} has no safetensors or .bin files. Download them.")

    def weight_files(self, skips: Callable[[str], bool] | None = None) -> list[str]:
        """Those that vLLM would load, less any shard whose every tensor the loader `skips`."""
        if INDEX in self.files:
            index = read_index(f"{self.model}/{INDEX}", self._read(INDEX))
            return sorted({file for name, file in index.items() if not (skips and skips(name))})
        files = [file for file in self.files if re.fullmatch(r"[^/]+\.safetensors", file)]
        return [file for file in files if not file.startswith("consolidated")] or files

    def check_files_without_headers(self) -> None:
        if self._folder.is_dir():
            check_tokenizer(self._folder)
            check_processors(self._folder)
            check_pickles(self._folder)

    def headers(self, files: list[str]) -> Headers:
        with ThreadPoolExecutor(8) as pool:
            return {name: t for one in pool.map(self._header, files) for name, t in one.items()}

    def _header(self, file: str) -> Headers:
        if self._folder.is_dir():
            tensors = read_typed_header(self._folder / file)
            return {name: Header(*tensor) for name, tensor in tensors.items()}
        from huggingface_hub import parse_safetensors_file_metadata

        try:
            remote = parse_safetensors_file_metadata(self.model, file).tensors
        except Exception as error:
            raise ValueError(f"{self.model}/{file} cannot be read ({error}). Try again.") from None
        return {name: Header(t.dtype, tuple(t.shape)) for name, t in remote.items()}
