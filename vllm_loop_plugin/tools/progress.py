"""Reports progress: bars on a terminal, or up to 100 lines a task when stderr is redirected."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console


class Progress:
    def __init__(self) -> None:
        self._console = Console(
            stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        self._bars = progress.Progress(*columns, console=self._console)
        self._start = time.monotonic()

    def say(self, line: str) -> None:
        self._console.print(line)

    def task(self, description: str, steps: int) -> Callable[[], None]:
        """Starts a task, and returns the function to call after each of its steps."""
        if self._console.is_interactive:
            self._bars.start()  # started late, so as not to clash with a download's bars
            bar = self._bars.add_task(description, total=steps, visible=steps > 0)
            return lambda: self._bars.advance(bar)
        done = iter(range(1, steps + 1))

        def log_step() -> None:
            step, elapsed = next(done), timedelta(seconds=round(time.monotonic() - self._start))
            if 100 * step // steps > 100 * (step - 1) // steps:
                self.say(f"{description}: {step}/{steps} ({elapsed})")

        return log_step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()
