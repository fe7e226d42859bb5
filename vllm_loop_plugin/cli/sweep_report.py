"""Prints the result of `vllm-loop sweep`."""

import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_loop_plugin.tools.sweep.shades import SHADES, HeatMap, Shade, maps_of
from vllm_loop_plugin.tools.sweep.statistics import CONFIDENCE

if TYPE_CHECKING:
    from vllm_loop_plugin.tools.sweep.pipeline import Report

_PLANS_SHOWN = 10


def as_json(report: "Report") -> str:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None  # JSON has no infinity

    plans = [
        {
            "loop_settings": score.repeat._asdict(),
            "perplexity": number(score.perplexity),
            "change": number(score.change),
            "change_interval": list(map(number, score.interval)),
            "is_better": score.is_better,
        }
        for score in report.scores
    ]
    head = {"model": report.model, "tokens": report.num_tokens, "baseline": number(report.baseline)}
    return json.dumps(head | {"plans": plans, "commands": report.commands}, indent=2)


def show(console: Console, report: "Report") -> None:
    for (passes, scale), cells in maps_of(report.scores).items():
        console.print(f"\n{passes} passes, scale {scale:g}", style="bold")
        for row in _map_rows(cells, console.width):
            console.print(row)
    legend = (Text.assemble(_cell(shade, 1), f" {shade.label}") for shade in SHADES)
    console.print(Text("\nPerplexity: ") + Text("  ").join(legend))

    console.print(f"\nThe best plans, on {report.num_tokens:,} tokens", style="bold")
    table = Table("Plan", "Perplexity", "Change", f"{CONFIDENCE:.0%} interval", box=None)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    table.add_row("unlooped", f"{report.baseline:.3f}")
    for repeat, perplexity, change, (low, high) in report.scores[:_PLANS_SHOWN]:
        order = repeat.short_form(report.num_layers)
        table.add_row(order, f"{perplexity:.3f}", f"{change:+.2%}", f"{low:+.2%} to {high:+.2%}")
    console.print(table)
    console.print(f"The intervals allow for having tried {len(report.scores):,} plans.")
    if better := sum(score.is_better for score in report.scores):
        verdict = f"Plans that are better beyond the uncertainty: {better:,}. For the best of them:"
    else:
        verdict = "No plan is better than the unlooped model beyond the uncertainty. For the first:"
    console.print(f"\n{verdict}", style="bold")
    for command in report.commands.values():
        console.print(f"  {command}")


def _cell(shade: Shade, width: int) -> Text:
    return Text(shade.mark.rjust(width), style=f"black on {shade.colour}")


def _map_rows(cells: HeatMap, columns: int) -> Iterator[Text]:
    """A row for each start, and a column for each end."""
    first, last = min(cells)[0], max(cells)[1]
    ends = range(first + 1, last + 1)
    width = 2 if 2 * len(ends) + 12 <= columns else 1
    header = ""
    for end in (end for end in ends if end % 5 == 0 or end in (ends[0], last)):
        if (space := (end - first) * width + 6 - len(header)) > len(str(end)):
            header += str(end).rjust(space)
    yield Text(f"start{header[5:]}  end")
    for start in range(first, last):
        label = Text(f"{start:>5} " + " " * width * (start - first))
        yield Text.assemble(
            label, *(_cell(cells[start, end], width) for end in ends if end > start)
        )
