"""`vllm-loop sweep`: scores a text with each range of a model's layers repeated."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand
from typing_extensions import override

from vllm_loop_plugin.cli.errors import fail

_MAX_CHOICES = 8  # of passes, and of scales
_MAX_SAMPLE = 1 << 20
_IN_A_LIST = re.compile(r"--(passes|scales)[ =][\d.,]+ [\d.,]+$")


class SweepCommand(TyperCommand):
    """It leaves unknown flags to vLLM, and reads `--passes 2 3` as `--passes 2,3`."""

    ignore_unknown_options = allow_extra_args = True

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if _IN_A_LIST.search(" ".join([*words[-2:], word])):
                words[-1] += f",{word}"
            else:
                words.append(word)
        return super().parse_args(ctx, words)


def sweep(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A folder or a Hub name.")],
    text: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="What to score: plain text, JSON Lines, CSV, Parquet, or the name of a data set "
            "on the Hub. Of a prompt and a completion, only the completion is scored.",
        ),
    ],
    text_columns: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="The columns that hold the text, a question before its answer.",
            show_default="found by their names",
        ),
    ] = "",
    layers: Annotated[
        str,
        typer.Option(metavar="A:B", help="Repeat only inside layers A to B-1.", show_default="all"),
    ] = ":",
    passes: Annotated[
        list[str] | None,
        typer.Option(metavar="2,3", help="How often a range runs.", show_default="2"),
    ] = None,
    scales: Annotated[
        list[str] | None,
        typer.Option(metavar="1,0.5", help="The strength of the repeats.", show_default="1"),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=2, max=_MAX_SAMPLE, help="Use only so many tokens of a long text."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the heat map, as PNG, SVG or PDF.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find which layers to repeat: score a text with each range looped.

    vLLM's own flags may follow, such as --dtype, --tensor-parallel-size and --max-model-len.
    A sweep that was interrupted goes on when it is run again.
    """
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm_loop_plugin.loop.plan import MAX_SCALE, MAX_VISITS
    from vllm_loop_plugin.tools.progress import Progress
    from vllm_loop_plugin.tools.sweep.repeats import all_repeats

    if model.startswith("-"):
        fail(f"{model} comes before the model's name. Put vLLM's flags after it.")
    span = _layers(layers)
    counts = _numbers("--passes", passes or ["2"], int, 2, MAX_VISITS)
    factors = _numbers("--scales", scales or ["1"], float, 0, MAX_SCALE)
    try:
        with _printing_to_stderr(), Progress() as progress:
            if plot:
                from vllm_loop_plugin.tools.sweep.plot import check_plot_file, write_plot

                check_plot_file(plot := plot.expanduser())
            from vllm_loop_plugin.tools.text.columns import quoted_list
            from vllm_loop_plugin.tools.text.documents import read_documents

            columns = [name for name in text_columns.split(",") if name.strip()]
            documents, unused = read_documents(text, columns, "--text-columns", prefers_pairs=True)
            if unused:
                progress.say(f"Columns not used: {quoted_list(unused)}.")
            from vllm_loop_plugin.tools.sweep import pipeline
            from vllm_loop_plugin.tools.sweep.settings import EngineSettings

            settings = EngineSettings(os.path.expanduser(model), context.args)
            repeats = all_repeats(span, counts, factors, settings.num_layers)
            windows = pipeline.read_windows(settings, documents, max_tokens)
            report = pipeline.sweep(settings, windows, repeats, progress)
        from vllm_loop_plugin.cli import sweep_report

        if as_json:
            print(sweep_report.as_json(report))
        else:
            console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
            sweep_report.show(console, report)
        if plot:
            write_plot(report, plot)
    except (OSError, ValueError) as error:
        fail(error)
    except KeyboardInterrupt:
        typer.echo("Stopped. Run the same command to go on.", err=True)
        raise typer.Exit(130) from None


def _layers(given: str) -> slice:
    if not (match := re.fullmatch(r"\s*(\d{0,9})\s*:\s*(\d{0,9})\s*", given)):
        fail(f"--layers is {given[:80]!r}. Set it to A:B, such as 10:20 for layers 10 to 19.")
    return slice(*(int(end) if end else None for end in match.groups()))


def _numbers(flag: str, given: list[str], kind: type, lowest: int, highest: int) -> list[Any]:
    words = " ".join(given).replace(",", " ").split()
    try:
        numbers = list(dict.fromkeys(map(kind, words)))
    except ValueError:
        numbers = [math.nan]
    if not (0 < len(numbers) <= _MAX_CHOICES and all(lowest <= n <= highest for n in numbers)):
        fail(
            f"{flag} is {','.join(words)[:80]!r}. Give up to {_MAX_CHOICES} "
            f"{'integers' if kind is int else 'numbers'} from {lowest} to {highest}, with commas."
        )
    return [int(number) if number % 1 == 0 else number for number in numbers]


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keeps the report clean: vLLM, its workers and native libraries log to standard output."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
