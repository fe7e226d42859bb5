"""Parquet and Arrow files and the Hub's data sets, through the optional package `datasets`."""

import glob
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.checkpoint.diagnose import refuse_unfinished
from vllm_loop_plugin.tools.text.columns import Row

SUFFIXES = (".parquet", ".arrow")
MAX_ROWS = 20_000  # calibration uses 65,536 tokens, so this is enough for rows of a few words
MAX_CHARACTERS = 256 << 20
MAX_FILE_BYTES = 1 << 30  # twice the usual size of a shard on the Hub


def file_rows(path: Path) -> list[Row]:
    """Reads a Parquet or Arrow file. A long table is sampled at evenly spaced rows."""
    refuse_unfinished(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, far more than is used. "
            "Give a part of it, or its name on the Hub."
        )

    def load(datasets: Any, cache: str) -> Any:
        # `load_dataset` would report each use to a download counter, even for a local file.
        if path.suffix.lower() == ".arrow":
            table = datasets.Dataset.from_file(str(path))
        else:
            pattern = glob.escape(str(path.absolute()))
            table = datasets.Dataset.from_parquet(pattern, cache_dir=cache)
        step = max(-(-len(table) // MAX_ROWS), 1)
        return table.select(range(0, len(table), step)).to_iterable_dataset()

    return _rows(str(path), load, "Check that the file is complete.")


def hub_rows(name: str) -> list[Row]:
    """The first rows of `owner/name[:subset[:split]]`. The rest is not downloaded."""
    repository, subset, split, *_ = *name.split(":"), "", ""

    def load(datasets: Any, cache: str) -> Any:
        return datasets.load_dataset(
            repository, subset or None, split=split or "train", streaming=True, cache_dir=cache
        )

    remedy = (
        "There is no such file either. Name a file, or a data set as OWNER/NAME[:SUBSET[:SPLIT]]; "
        "for a gated one, run `hf auth login`."
    )
    return _rows(name, load, remedy)


def _rows(name: str, load: Callable[[Any, str], Any], remedy: str) -> list[Row]:
    try:
        import datasets
    except ImportError:
        raise ValueError(
            f"{name} needs the package datasets, as Parquet, Arrow and the Hub's "
            "data sets do. Run `pip install datasets`, or name a file of text, JSON Lines or CSV."
        ) from None
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:
        try:
            return list(_first_rows(load(datasets, cache).decode(False)))
        except Exception as error:  # Arrow, the Hub and its HTTP client share no base class
            cause = one_line(error.__cause__ or error, 400)
            raise ValueError(f"{name} cannot be read ({cause}). {remedy}") from None


def _first_rows(table: Any) -> Iterator[Row]:
    size = 0
    for number, record in enumerate(itertools.islice(table, MAX_ROWS), 1):
        yield f"row {number}", record
        if (size := size + len(str(record))) > MAX_CHARACTERS:
            return
