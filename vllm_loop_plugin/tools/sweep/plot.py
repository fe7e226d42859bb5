"""Draws a sweep's heat maps as a picture: a row for each number of passes, a column per scale."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vllm_loop_plugin.tools.sweep.shades import SHADES, maps_of

if TYPE_CHECKING:
    from vllm_loop_plugin.tools.sweep.pipeline import Report

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def check_plot_file(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f"--plot is {path}. Name a file that ends in {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot is {path}, but {path.parent} is no folder. Make it first.")


def write_plot(report: "Report", path: Path) -> None:
    maps = maps_of(report.scores)
    rows, columns = (len({key[place] for key in maps}) for place in (0, 1))
    figure = Figure((3.6 * columns + 2.4, 3.6 * rows + 0.6), dpi=130, layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False)
    colours = [shade.colour for shade in SHADES]
    shading = {
        "cmap": ListedColormap(colours),
        "norm": BoundaryNorm(range(len(colours) + 1), len(colours)),
    }
    for panel, ((passes, scale), cells) in zip(panels.flat, maps.items(), strict=True):
        first, last = min(cells)[0], max(cells)[1]
        grid = np.full((last - first, last - first), np.nan)
        for (start, end), shade in cells.items():
            grid[start - first, end - first - 1] = SHADES.index(shade)
        image = panel.imshow(
            grid, extent=(first + 0.5, last + 0.5, last - 0.5, first - 0.5), **shading
        )
        panel.set(title=f"{passes} passes, scale {scale:g}", xlabel="end", ylabel="start")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    bar = figure.colorbar(image, ax=panels, label="change in perplexity")
    bar.set_ticks([n + 0.5 for n in range(len(SHADES))], labels=[shade.label for shade in SHADES])
    bar.minorticks_off()
    unlooped = f"perplexity {report.baseline:.2f} unlooped, on {report.num_tokens:,} tokens"
    figure.suptitle(f"{Path(report.model).name}\n{unlooped}", parse_math=False)
    figure.savefig(path)
