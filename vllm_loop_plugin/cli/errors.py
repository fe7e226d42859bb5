"""Ends a command on bad input with a one-line error and no traceback."""

from typing import NoReturn

import typer


def fail(cause: object) -> NoReturn:
    typer.echo(f"Error: {cause}", err=True)
    raise typer.Exit(1) from None
