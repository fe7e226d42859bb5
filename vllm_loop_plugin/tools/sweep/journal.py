"""Keeps each score on disk as it arrives, so that an interrupted sweep loses none."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from vllm import envs

from vllm_loop_plugin.tools.sweep.repeats import Repeat

_PLAN = "first = ? AND stop = ? AND passes = ? AND scale = ?"


class Journal:
    """For each plan and batch, the batch's share of each block's loss."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute(
            "CREATE TABLE IF NOT EXISTS losses (first, stop, passes, scale, batch, sums, "
            "PRIMARY KEY (first, stop, passes, scale, batch))"
        )

    def has(self, repeat: Repeat, batch: int) -> bool:
        query = f"SELECT 1 FROM losses WHERE {_PLAN} AND batch = ?"
        return bool(self._database.execute(query, (*repeat, batch)).fetchall())

    def add(self, repeat: Repeat, batch: int, sums: np.ndarray) -> None:
        row = (*repeat, batch, sums.tobytes())
        self._database.execute("INSERT OR REPLACE INTO losses VALUES (?, ?, ?, ?, ?, ?)", row)

    def total(self, repeat: Repeat) -> np.ndarray:
        rows = self._database.execute(f"SELECT sums FROM losses WHERE {_PLAN}", repeat)
        return np.sum([np.frombuffer(sums) for (sums,) in rows], axis=0)


@contextlib.contextmanager
def open_journal(identity: object) -> Iterator[Journal]:
    """`identity` is all that the scores depend on. Only its hash is stored."""
    name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    path = Path(envs.VLLM_CACHE_ROOT, "vllm_loop_plugin", "sweeps", f"{name}.sqlite")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
            yield Journal(database)
    except sqlite3.Error as error:
        raise ValueError(
            f"The sweep's scores cannot be kept in {path} ({error}). Delete that file if it is "
            "damaged, or set VLLM_CACHE_ROOT to a local folder with free space."
        ) from None
