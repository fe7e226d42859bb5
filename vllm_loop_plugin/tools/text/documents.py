"""Reads the documents of a file, or of a data set on the Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vllm_loop_plugin.tools.text import tables
from vllm_loop_plugin.tools.text.chats import Document
from vllm_loop_plugin.tools.text.columns import Row, to_documents
from vllm_loop_plugin.tools.text.text_files import (
    COMPRESSIONS,
    csv_rows,
    json_rows,
    read_text,
)

_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_FILE_SUFFIXES = (".txt", ".md", *_JSON, *_CSV, *tables.SUFFIXES, *COMPRESSIONS)
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[^:/]*){0,2}")


def read_documents(
    name: str,
    columns: Sequence[str] = (),
    flag: str = "--calibration-columns",
    prefers_pairs: bool = False,
) -> tuple[list[Document], list[str]]:
    """Returns the documents and the columns that were not used. `flag` gave the `columns`.

    With `prefers_pairs`, a prompt and its completion go before a text that joins them.
    """
    content = _read(name, is_table=bool(columns))
    if isinstance(content, str):
        return [content.strip()], []
    return to_documents(name, content, columns, flag, prefers_pairs)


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
