"""Draws docs/speed.svg from the README's table of ratios. Run it with `make chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]


def main() -> None:
    rows = re.findall(r"^\| (.*?) \|.*\| ([\d.]+)x \|$", (ROOT / "README.md").read_text(), re.M)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed"}  # small, and repeatable
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.32 * len(rows)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.25)  # a browser's font may be wider
    bars = axes.barh([label for label, _ in rows], [float(ratio) for _, ratio in rows])
    axes.bar_label(bars, [f"{ratio}x" for _, ratio in rows], padding=4)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_xlabel("Speed, with the baseline at 1")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
