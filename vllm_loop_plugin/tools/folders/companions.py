"""Finds the files to copy beside the weights: tokenizer, processors, licence, code and MTP head.

The result is often shared, and a training folder also holds data, logs and keys. So a file is
copied only if it is known to belong to a model.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from vllm_loop_plugin.checkpoint.diagnose import DOWNLOAD_AGAIN, read_json, refuse_lfs_pointer
from vllm_loop_plugin.checkpoint.headers import read_header

PROCESSORS = ("preprocessor_config.json", "processor_config.json")
# Mistral's `params.json` is not here: it would send vLLM to Mistral's own format of weights.
_READ_BY_NAME = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.tiktoken", "tiktoken.model"),
    *("tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *(*PROCESSORS, "video_preprocessor_config.json", "generation_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("mtp/config.json", "mtp/model.safetensors.index.json"),
)
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_LICENCE = re.compile(
    r"((MODEL_)?LICEN[CS]E([-_](MODEL|CODE|APACHE|MIT))?|NOTICE|COPYING|USE_POLICY)"
    r"(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
# What to fetch from the Hub, before the files can be looked at.
SMALL_FILES = (
    *_READ_BY_NAME,
    *("*.py", "*.model", "*vocab*", "[0-9]_*/*"),
    *("*LICEN*", "Licen*", "NOTICE*", "Notice*", "USE_POLICY*", "COPYING*"),
)
MTP_FILES = ("*mtp*.safetensors", "mtp/*.safetensors")


def companion_files(folder: Path, config: dict[str, Any]) -> list[Path]:
    """Raises if one is broken, which would otherwise show only after the long work."""
    found = set(_matching(folder, _READ_BY_NAME))
    configs = [config, *map(_read_checked, sorted(found))]
    found.update(path for path in folder.iterdir() if _LICENCE.fullmatch(path.name))
    code = list(_own_code(folder, configs))
    found.update(code, _vocabularies(folder, code), _pooling_modules(folder), _mtp_heads(folder))
    return sorted(path for path in found if path.is_file())


def left_behind(folder: Path, used: Collection[Path]) -> list[str]:
    """The names of the files that are not used. A wholly unused subfolder is listed once."""
    names = []
    for path in sorted(set(folder.iterdir()) - set(used)):
        if any(path in file.parents for file in used):
            names += [f"{path.name}/{name}" for name in left_behind(path, used)]
        else:
            names.append(path.name + "/" * path.is_dir())
    return names


def _matching(folder: Path, patterns: Collection[str]) -> list[Path]:
    """Unlike `Path.glob` of a plain name, this also finds a link whose file is gone."""
    places = ((folder / Path(pattern).parent, pattern) for pattern in patterns)
    return [path for place, pattern in places for path in place.glob("*") if path.match(pattern)]


def _read_checked(path: Path) -> dict[str, Any]:
    """Refuses a file that would give a broken copy. Returns its content if it is JSON."""
    if not path.exists():
        raise ValueError(f"{path} is a link to a missing file. Download it again.")
    if path.suffix == ".json" and path.name != "modules.json":  # which holds a list
        return read_json(str(path), path.read_bytes())
    refuse_lfs_pointer(path, path.read_bytes())
    return {}


def _own_code(folder: Path, configs: list[dict[str, Any]]) -> Iterator[Path]:
    """The modules that an `auto_map` names, and those that they import. None is run."""
    named = set()
    for config in configs:
        auto_map = config.get("auto_map")
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            classes = entry if isinstance(entry, list) else [entry]
            named |= {name.rpartition(".")[0] for name in classes if isinstance(name, str)}
    modules = set(folder.glob("*.py"))
    for module in (path for path in modules if path.stem in named):
        try:
            imported = map(Path, get_relative_import_files(module))
        except (OSError, UnicodeDecodeError) as error:
            message = f"{module} or an import cannot be read ({error}). {DOWNLOAD_AGAIN}"
            raise ValueError(message) from None
        yield from (module, *modules.intersection(imported))


def _vocabularies(folder: Path, code: list[Path]) -> list[Path]:
    """The files that a checkpoint's own tokenizer class asks for."""
    source = "".join(module.read_text("utf-8") for module in code)
    tables = " ".join(re.findall(r"vocab_files_names\s*=\s*\{(.*?)\}", source, re.I | re.S))
    return [path for path in folder.iterdir() if path.name in re.split("[\"']", tables)]


def _pooling_modules(folder: Path) -> Iterator[Path]:
    """Sentence Transformers' modules. Without them, vLLM would pool embeddings differently."""
    listing = folder / "modules.json"
    listed = listing.read_text("utf-8") if listing.is_file() else ""
    for path in folder.iterdir():
        if f'"{path.name}"' in listed:
            yield from (path / name for name in _MODULE_FILES)


def _mtp_heads(folder: Path) -> Iterator[Path]:
    named = _matching(folder, MTP_FILES)
    for path in {*named, *folder.glob("*.safetensors")}:
        try:
            parts = {name.partition(".")[0] for name in read_header(path)}
        except ValueError:
            if path in named:
                raise
            continue  # such as another copy of the weights, which was never downloaded
        if parts == {"mtp"} or ("mtp" in parts and path in named):
            yield path
