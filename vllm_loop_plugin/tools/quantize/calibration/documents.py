"""The documents to calibrate on: the user's, or the texts that come with the package."""

import os
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from vllm_loop_plugin.tools.quantize.calibration import tables
from vllm_loop_plugin.tools.quantize.calibration.chats import Chat, Document
from vllm_loop_plugin.tools.quantize.calibration.columns import Row, to_documents
from vllm_loop_plugin.tools.quantize.calibration.text_files import (
    COMPRESSIONS,
    csv_rows,
    json_rows,
    read_text,
)

_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_FILE_SUFFIXES = (".txt", ".md", *_JSON, *_CSV, *tables.SUFFIXES, *COMPRESSIONS)
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[^:/]*){0,2}")


def built_in(name: str) -> list[Document]:
    """In these files a line of `%%` ends a document, and one of `==` ends a turn of a chat."""
    text = (files(__package__) / "texts" / f"{name}.txt").read_text(encoding="utf-8")
    documents = (part.split("\n==\n") for part in text.strip().split("\n%%\n"))
    return [turns[0] if len(turns) == 1 else _dialogue(turns) for turns in documents]


def _dialogue(turns: list[str]) -> Chat:
    return Chat([{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)])


def read_documents(name: str, columns: Sequence[str] = ()) -> tuple[list[Document], list[str]]:
    """Reads a file or a Hub data set. Returns its documents and the columns that were not used."""
    content = _read(name, is_table=bool(columns))
    if isinstance(content, str):
        return [content.strip()], []
    return to_documents(name, content, columns)


def _read(name: str, is_table: bool) -> str | list[Row]:
    path = Path(os.path.expanduser(name))
    # A mistyped path is not sent to the Hub.
    is_local = path.parent.exists() or path.suffix.lower() in _FILE_SUFFIXES
    if _HUB_NAME.fullmatch(name) and not is_local:
        return tables.hub_rows(name)
    if path.suffix.lower() in tables.SUFFIXES:
        return tables.file_rows(path)
    text = read_text(path)
    suffix = Path(path.stem if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    if suffix in _JSON or _JSON_START.match(text):
        return list(json_rows(path, text))
    return list(csv_rows(path, text)) if is_table or suffix in _CSV else text
