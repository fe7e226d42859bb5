"""What is copied beside the weights: tokenizer, processors, licence, and an MTP head's own file."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from vllm_loop_plugin.checkpoint.downloads import refuse_lfs_pointer
from vllm_loop_plugin.checkpoint.headers import read_header
from vllm_loop_plugin.checkpoint.json_files import read_json

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICEN*", "NOTICE*")
MTP_FILES = ("*mtp*.safetensors", "mtp/*")
# These describe the old weights. `params.json` would send vLLM to Mistral's own format.
_LEFT_BEHIND = ("config.json", "*.index.json", "params.json", ".*")
_SERVED = (
    *("*config.json", "*_tokens*.json", "tokenizer.*", "vocab.*", "merges.txt"),
    *("*.jinja", "chat_template.json", "*.safetensors"),
)


def _matches(name: object, patterns: Iterable[str]) -> bool:
    return any(fnmatch(str(name), pattern) for pattern in patterns)


def _holds_only_a_head(path: Path) -> bool:
    try:
        return {name.partition(".")[0] for name in read_header(path)} == {"mtp"}
    except ValueError:  # such as another copy of the weights, which was never downloaded
        return False


def _found(folder: Path) -> list[Path]:
    patterns = (*SMALL_FILES, *MTP_FILES, "additional_chat_templates/*")
    found = {path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()}
    found.update(filter(_holds_only_a_head, folder.glob("*.safetensors")))
    return sorted(path for path in found if not _matches(path.relative_to(folder), _LEFT_BEHIND))


def companion_files(folder: Path) -> list[Path]:
    return [path for path in _found(folder) if path.is_file()]


def check_companions(folder: Path) -> None:
    """Those that vLLM will read. A broken one would otherwise show only after the long work."""
    for path in (path for path in _found(folder) if _matches(path.name, _SERVED)):
        if not path.exists():
            raise ValueError(f"{path} is a link to a missing file. Download it again.")
        if path.suffix == ".safetensors":
            read_header(path)
        elif path.suffix == ".json":
            read_json(str(path), path.read_bytes())
        else:
            refuse_lfs_pointer(path, path.read_bytes())
