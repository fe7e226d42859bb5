"""Files that are text: prose, JSON, JSON Lines and CSV, compressed or not."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from vllm_loop_plugin.checkpoint.diagnose import refuse_lfs_pointer
from vllm_loop_plugin.tools.text.chats import is_chat
from vllm_loop_plugin.tools.text.columns import Row

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 << 20
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# With every code page allowed, the detector mistakes French for Baltic and changes letters.
_ENCODINGS = ["utf_8", "cp1252", *(f"utf_{n}{end}" for n in (16, 32) for end in ("", "_le", "_be"))]
_MAX_CHAOS = 0.2  # charset_normalizer's default limit on how garbled a decoding may look
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def read_text(path: Path) -> str:
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{path} cannot be read: {cause}.") from None
    refuse_lfs_pointer(path, content)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, far more than is used. "
            "Give a part of it, such as the output of `shuf -n 2000`."
        )
    # Every encoding that can decode the file, the least garbled first.
    readings = charset_normalizer.from_bytes(
        content, steps=32, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    best = min(readings, key=lambda each: not _is_certain(each), default=None)
    if best is None or not (_is_certain(best) or best.chaos < _MAX_CHAOS):
        raise ValueError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8; "
            "unpack an archive, and export a spreadsheet as CSV."
        )
    if "cp1252" in best.could_be_from_charset and not _is_certain(best):
        # The bytes alone cannot tell Windows-1252 from the Polish or Turkish code pages.
        logger.warning(
            "%s is read as Windows-1252. If it has another code page, save it as UTF-8.", path
        )
    return re.sub(r"\r\n?", "\n", str(best).removeprefix("\ufeff"))


def _is_certain(reading: charset_normalizer.CharsetMatch) -> bool:
    """Trusts a byte-order mark, or valid UTF-8 without the zero bytes that suggest UTF-16."""
    return reading.bom or ("utf_8" in reading.could_be_from_charset and b"\0" not in reading.raw)


def json_rows(path: Path, text: str) -> Iterator[Row]:
    """Reads JSON Lines or a JSON array. Records may differ in their keys and types."""
    decoder, line, counted, end = json.JSONDecoder(strict=False), 1, 0, 0
    while (start := _BETWEEN_RECORDS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", line)
            raise ValueError(
                f"{path}, line {line}, is not JSON ({error}). Correct or remove that record."
            ) from None
        if isinstance(value, list) and not is_chat(value):
            yield from ((f"record {number}", each) for number, each in enumerate(value, 1))
        else:
            yield f"line {line}", value


def csv_rows(path: Path, text: str) -> Iterator[Row]:
    """Every cell stays text: `007` and `NA` are not read as a number and a missing value."""
    first_line = text.lstrip("\n").partition("\n")[0]
    delimiter = max("\t,;|" if ".tsv" in path.name.lower() else ",;\t|", key=first_line.count)
    csv.field_size_limit(MAX_FILE_BYTES)
    is_spaced = f"{delimiter} " in first_line  # otherwise a cell's first space is part of its text
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    filled = (cells for cells in reader if "".join(cells).strip())
    try:
        header = [name.strip() or f"column {n}" for n, name in enumerate(next(filled, []), 1)]
        if len({name.lower() for name in header}) < len(header):
            raise csv.Error("two columns have the same name")
        for cells in filled:
            if any(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
            yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num}, is not CSV: {error}. Put the columns' names in the "
            "first line, and quote cells that hold a separator or a quote. Name plain text .txt."
        ) from None
