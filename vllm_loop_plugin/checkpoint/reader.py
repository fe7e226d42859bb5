"""Reads a checkpoint in a folder or on the Hub, and downloads only the files that are asked for."""

import contextlib
import fnmatch
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from vllm_loop_plugin.base.compat import ModelConfig, get_logger
from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.checkpoint.diagnose import read_json
from vllm_loop_plugin.checkpoint.headers import Headers, meta_tensor, read_header

CONFIG, SINGLE_FILE = "config.json", "model.safetensors"
INDEX, PICKLE_INDEX = f"{SINGLE_FILE}.index.json", "pytorch_model.bin.index.json"
# A layout of weight files is the name of its index, and a pattern for the files where it has none.
Layout = tuple[str, str]
MISTRAL: Layout = ("consolidated.safetensors.index.json", "consolidated*.safetensors")
SAFETENSORS: Layout = (INDEX, "*.safetensors")
_VLLM_ORDER = (MISTRAL, SAFETENSORS, (PICKLE_INDEX, "*model*.bin"), ("", "*.pt"))

logger = get_logger(__name__)
# vLLM gives a quantization config the model's name, but not its `--hf-token`.
_tokens: dict[str, str | bool | None] = {}


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, cache: str | None = None) -> None:
        self.name, self.is_local = name, Path(name).is_dir()
        self._revision, self._cache = revision, cache
        self.hub_fault: str | None = None  # why `files` lists only what is in the cache

    @classmethod
    def of(cls, model_config: ModelConfig, cache: str | None = None) -> "Checkpoint":
        _tokens[model_config.model] = model_config.hf_token
        return cls(model_config.model, model_config.revision, cache)

    @cached_property
    def _commit(self) -> dict[str, Any]:
        """The arguments for each call to the Hub. They name one commit, even if a branch moves."""
        token = _tokens.get(self.name)
        self._revision = hub.resolve_revision(self.name, revision=self._revision, token=token)
        return {"revision": self._revision, "token": token}

    @property
    def revision(self) -> str | None:
        """The revision to give vLLM, so that it reads the same commit. It is resolved only once."""
        return self._revision if self.files and not self.is_local else None

    @cached_property
    def files(self) -> list[str]:
        """If the Hub does not answer, these are the files in its local cache."""
        folder = Path(self.name)
        if folder.is_file():
            raise ValueError(f"{self.name} is a file. Name the folder that holds {CONFIG}.")
        if not self.is_local and os.getenv("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
            return []  # The name is not the Hub's, so only the load will see the files.
        if not self.is_local:
            with self._explaining(f"{self.name} is no folder, and"):
                try:
                    return sorted(hub.list_repo_files(self.name, **self._commit))
                except errors.RevisionNotFoundError:
                    raise
                except Exception as error:
                    if not (config := self._cached(CONFIG)):
                        raise
                    folder, self.hub_fault = config.parent, self._cause(error)
                    logger.warning_once("%s has no list of files: %s", self.name, self.hub_fault)
        found = (path for depth in ("*", "[!.]*/*") for path in folder.glob(depth))
        return sorted(path.relative_to(folder).as_posix() for path in found if not path.is_dir())

    def _cached(self, file: str) -> Path | None:
        # A cache's own record of a branch may be stale, so look for the commit if it is known.
        revision = getattr(self._revision, "resolved", self._revision)
        path = hub.try_to_load_from_cache(self.name, file, self._cache, revision)
        return Path(path) if isinstance(path, str) else None

    def path(self, file: str) -> Path:
        """Downloads the file if need be."""
        if self.is_local:
            return Path(self.name, file)
        with self._explaining(f"{self.name}/{file} cannot be read:"):
            return self._cached(file) or Path(
                hub.hf_hub_download(self.name, file, cache_dir=self._cache, **self._commit)
            )

    def json(self, file: str) -> dict[str, Any]:
        """Returns an empty dict if there is no such file."""
        is_there = file in self.files
        if self.hub_fault and not is_there:  # the Hub may give a file, though it gave no list
            with contextlib.suppress(ValueError):
                is_there = self.path(file).is_file()
        return read_json(f"{self.name}/{file}", self.path(file).read_bytes()) if is_there else {}

    def index(self, file: str) -> dict[str, str]:
        """Maps each tensor that an index lists to its file."""
        content = self.json(file) if file else {}
        files = content.get("weight_map") if content or file in self.files else {}
        if not isinstance(files, dict):
            raise ValueError(f"{self.name}/{file} is no index of tensors. Download it again.")
        return {tensor: str(file) for tensor, file in files.items()}

    def weight_files(self, layouts: Sequence[Layout] = _VLLM_ORDER) -> list[str]:
        """The files of the first layout that has any. By default, those that vLLM would load."""
        absent: list[str] = []
        for index, pattern in layouts:
            matches = (file for file in fnmatch.filter(self.files, pattern) if "/" not in file)
            files = sorted(set(self.index(index).values() or matches))
            if not set(files).isdisjoint(self.files):
                return files
            absent = absent or files
        return absent

    @cached_property
    def tensors(self) -> dict[str, str]:
        """Maps each tensor to its file. Empty for pickles, and for Mistral's own files."""
        return self.index(INDEX) or self.tensors_in(
            set(self.weight_files([SAFETENSORS])) - set(self.weight_files([MISTRAL]))
        )

    def tensor_names(self) -> list[str]:
        """Unlike `tensors`, this also lists Mistral's files, and pickles that are on disk."""
        return list(self.tensors or self.headers(self.weight_files()))

    def tensors_in(self, files: Iterable[str]) -> dict[str, str]:
        return {name: file for file in sorted(files) for name in self._header(file)}

    def mtp_head(self) -> dict[str, str]:
        """Maps an MTP head's tensors to their files: in the index, in `mtp/`, or in the folder."""
        others = set(fnmatch.filter(self.files, "*.safetensors")) - set(self.tensors.values())
        for folder in (None, "mtp", ""):
            files = (file for file in others if file.rpartition("/")[0] == folder)
            tensors = self.tensors if folder is None else self.tensors_in(files)
            if head := {name: file for name, file in tensors.items() if name.startswith("mtp.")}:
                return head
        return {}

    def headers(self, files: Iterable[str]) -> Headers:
        """A pickle on the Hub gives none, since its list of tensors cannot be fetched alone."""
        with ThreadPoolExecutor(8) as pool:
            return {name: t for one in pool.map(self._header, files) for name, t in one.items()}

    def _header(self, file: str) -> Headers:
        if self.is_local or self._cached(file):
            return read_header(self.path(file))
        if not file.endswith(".safetensors"):
            return {}
        with self._explaining(f"{self.name}/{file} cannot be read:"):
            header = hub.parse_safetensors_file_metadata(self.name, file, **self._commit)
        return {name: meta_tensor(t.dtype, t.shape) for name, t in header.tensors.items()}

    @contextlib.contextmanager
    def _explaining(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub's errors share no base class with its HTTP client's.
            raise ValueError(f"{subject} {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        log_in = "run `hf auth login` or set HF_TOKEN."
        if isinstance(error, errors.GatedRepoError):
            return f"the repository is gated. Ask for access on its page, then {log_in}"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"the Hub has no such model. Check the name; for a private model, {log_in}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the repository has no revision {self._revision!r}. Check --revision."
        if hub.is_offline_mode():
            return "offline mode fetches nothing that the cache lacks. Unset HF_HUB_OFFLINE."
        return f"the Hub does not give it ({one_line(error, 300)}). Check the connection."
