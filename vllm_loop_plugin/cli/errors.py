"""Ends a command on bad input with a one-line error and no traceback."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import typer


def fail(cause: object, status: int = 1) -> NoReturn:
    typer.echo(f"Error: {cause}", err=True)
    raise typer.Exit(status) from None


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Reports the errors of a command that writes a checkpoint."""
    # Turn SIGTERM into an exception, so that partial output is removed as it is after Ctrl-C.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except ValueError as error:
        fail(error)
    except OSError as error:
        fail(f"{error}. Check the permissions and the free space for {folder}.")
    finally:
        signal.signal(signal.SIGTERM, handler)
