"""Draws the chart in docs/performance.md from the figures of `compare.py --json`. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("docs/performance.png"))
    options = parser.parse_args()
    comparisons = {title: rows for path in options.figures for title, rows in json.loads(path.read_text()).items()}
    heights = [len(rows) + 0.5 for rows in comparisons.values()]
    figure = Figure((8, 0.24 * sum(heights) + 0.6 * len(heights)), layout="constrained")
    panels = figure.subplots(len(comparisons), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, rows) in zip(panels, comparisons.items(), strict=True):
        rates = [row["Images/s"] for row in rows]
        bars = axes.barh([row["Loader"] for row in rows], rates, color=["#6c3fd1"] + ["#b4b4bd"] * (len(rows) - 1))
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(xticks=[], xlim=(0, 1.12 * max(rates)))
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("images a second; each panel has its own scale", fontsize=9)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
