"""Measures every figure of the manual in one run, and writes it into docs/performance.md, its chart and the README.

Run it with `make figures PHOTOS=folder`, on an idle machine. In a page, it replaces what stands between
`<!-- figures: NAME -->` and `<!-- end -->`. The measurements stay in build/figures, with the tables that no page shows.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from matplotlib.figure import Figure
from tables import Table, markdown, number

BENCHMARKS = Path(__file__).parent
RESULTS = BENCHMARKS.parent / "build/figures"
CORES = len(os.sched_getaffinity(0))
#: Each script's arguments, and those that `--trial` adds to see quickly that everything runs.
RUNS = {
    "every_recipe": ("{photos}", "--count 4 --turns 1"),
    "ways_in": ("{photos} --width 500", "--count 40 --turns 1"),
    "compare": ("{photos} --width 500 --seconds 1 --match photos raw jpeg", "--count 300 --turns 1 --seconds 0.01"),
    "volumes": ("--seconds 1", "--scans 1 --size 100 100 100 --turns 1 --seconds 0.01"),
    "clips": ("{photos} --seconds 1", "--videos 2 --size 128 128 --turns 1 --seconds 0.01"),
    "reopen": ("{scratch} --counts 100000", "--counts 200 --turns 1"),
}
PEERS = {"FFCV": "ffcv", "LitData": "litdata", "DALI": "nvidia-dali-cuda130", "MONAI": "monai", "torch": "torch"}
#: The chart's panels of loaders: a script, its table, and a title.
PANELS = [
    ("compare", "photos", "From the photos, float32 batches: images a second"),
    ("compare", "raw", "Stored raw, uint8 batches: images a second"),
    ("compare", "jpeg", "Stored as JPEG, uint8 batches: images a second"),
    ("volumes", "patches", "Scans: labelled patches of 96 x 96 x 96 a second"),
    ("clips", "clips", "Video: clips of 16 frames a second"),
]
OURS, THEIRS = "#6c3fd1", "#b4b4bd"
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

#: Each script's tables, by their titles.
Results = dict[str, dict[str, Table]]


class Bar(NamedTuple):
    name: str
    length: float
    label: str
    colour: str


def measure(photos: Path, folder: Path, trial: bool) -> None:
    """Runs each script in a process of its own, and leaves its tables in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for script, (arguments, trial_arguments) in RUNS.items():
        output, started = folder / f"{script}.json", time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            words = arguments.split() + (trial_arguments.split() if trial else [])
            words = [word.format(photos=photos, scratch=scratch) for word in words]
            subprocess.run([sys.executable, BENCHMARKS / f"{script}.py", *words, "--json", output], check=True)
        print(f"\n{script}.py took {time.monotonic() - started:.0f} s", flush=True)


def by_name(rows: Table) -> dict[str, dict[str, Any]]:
    return {next(iter(row.values())): row for row in rows}


def mean_and_range(recipes: Table) -> list[str]:
    leads = [row["Our lead"] for row in recipes]
    return [number(value) for value in (statistics.geometric_mean(leads), min(leads), max(leads))]


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def machine() -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    versions = ", ".join(f"{name} {importlib.metadata.version(package)}" for name, package in PEERS.items())
    return paragraph(
        f"All figures are from one run on {CORES} cores ({cpu[0]}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, Linux, Python {platform.python_version()} and no GPU. "
        f"The versions are {versions}."
    )


def headline(results: Results) -> str:
    mean, worst, _ = mean_and_range(results["every_recipe"]["headline"])
    rows = by_name(results["compare"]["raw"] + results["compare"]["photos"])
    lead = {name: number(row["Our lead"]) for name, row in rows.items()}
    return paragraph(
        f"With your own transform objects and the same pixels, ten published recipes run {mean} times as fast as in a "
        f"hand-written `Dataset`, as a geometric mean; the worst runs {worst} times as fast. On {CORES} cores, a "
        f"random resized crop and flip gives {lead['FFCV']} times FFCV's images a second, or {lead['FFCV, no flip']} "
        f"times if FFCV leaves out its slow flip. It gives {lead['ImageFolder']} times those of torchvision's "
        "`ImageFolder`, which includes the gain from the cache's smaller images."
    )


def losses(results: Results) -> str:
    photos, raw = (by_name(results["compare"][name]) for name in ("photos", "raw"))
    on_photos = photos["lazydata"], photos["ImageFolder"], "`ImageFolder`"
    on_raw = raw["lazydata"], raw["hand-written memmap"], "A hand-written `Dataset`"
    costs = [
        ("Memory with uint8 batches, MB", "Memory, MB", on_raw),
        ("Memory with float32 batches, MB", "Memory, MB", on_photos),
        ("Disk for a raw cache, MB", "Disk, MB", (*on_photos[:2], "The photos themselves")),
    ]
    return markdown(
        [
            {"Cost": cost, "Ours": ours[column], "Theirs": theirs[column], "Compared with": name}
            for cost, column, (ours, theirs, name) in costs
        ]
    )


def recipes(results: Results) -> str:
    others = results["every_recipe"]["profiled"] + results["every_recipe"]["held-out"]
    mean, worst, best = mean_and_range(others)
    return f"On {len(others)} more recipes, our lead averages {mean}, and ranges from {worst} to {best}."


def warm_start(results: Results) -> str:
    (row,) = results["reopen"]["warm start"]
    files, listed, frozen = (number(row[column]) for column in ("Files", "Seconds", "Seconds with rescan=False"))
    return f"A warm start on {files} files takes {listed} s, or {frozen} s with `rescan=False`."


def loader_bars(rows: Table) -> list[Bar]:
    def bar(row: dict[str, Any]) -> Bar:
        name, rate = row["Loader"], row["Samples a second"]
        if name.startswith("lazydata"):
            return Bar(name, rate, number(rate), OURS)
        return Bar(name, rate, f"{number(rate)}  (our lead: {number(row['Our lead'])})", THEIRS)

    return [bar(row) for row in rows]


def draw_chart(results: Results, path: Path) -> None:
    panels = {
        "Published recipes: times as fast as a hand-written Dataset": [
            Bar(row["Recipe"], row["Our lead"], number(row["Our lead"]), OURS)
            for row in results["every_recipe"]["headline"]
        ],
        **{title: loader_bars(results[script][table]) for script, table, title in PANELS},
    }
    heights = [len(bars) + 0.5 for bars in panels.values()]
    figure = Figure((8.5, 0.22 * sum(heights) + 0.35 * len(heights)), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(len(panels), height_ratios=heights), panels.items(), strict=True):
        names, lengths, labels, colours = zip(*bars, strict=True)
        axes.bar_label(axes.barh(names, lengths, color=colours), labels, padding=3)
        axes.set(xticks=[], xlim=(0, 1.4 * max(lengths)), ylim=(len(bars) - 0.4, -0.6))
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def write_pages(results: Results, root: Path) -> None:
    blocks = {
        "headline": headline(results),
        "machine": machine(),
        "losses": losses(results),
        "recipes": recipes(results),
        "ways": markdown(results["ways_in"]["ways"]),
        "start": warm_start(results),
    }
    (root / "docs").mkdir(exist_ok=True)
    draw_chart(results, root / "docs/performance.png")
    for page in ("README.md", "docs/performance.md"):
        text = (BENCHMARKS.parent / page).read_text(encoding="utf-8")
        text = BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}", text)
        (root / page).write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with JPEG photos below it, some of them 500 pixels wide")
    parser.add_argument("--trial", action="store_true", help="measure at a tiny size, and leave the pages alone")
    parser.add_argument("--redraw", action="store_true", help="write the last run's figures again, without measuring")
    options = parser.parse_args()
    folder = RESULTS / "trial" if options.trial else RESULTS
    # A missing peer stops the run now, and not after the measurements.
    print(machine())
    if not options.redraw:
        measure(options.photos, folder, options.trial)
    results = {script: json.loads((folder / f"{script}.json").read_text()) for script in RUNS}
    write_pages(results, folder if options.trial else BENCHMARKS.parent)


if __name__ == "__main__":
    main()
