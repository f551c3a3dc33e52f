"""Feature batches from a table, against a row-by-row Dataset over a tensor; and what converting the table costs.

python benchmarks/features.py

The table is generated: 28 columns of numbers with gaps, 4 of categories, and a class. Ours standardizes, fills and
codes every batch as it is drawn; the Dataset gets the finished tensor.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv
import torch
from torch.utils.data import DataLoader, TensorDataset
from usage import Peak

from lightning_lazydata import LazyDataModule

NUMBERS, CATEGORIES = [f"x{n}" for n in range(28)], [f"c{n}" for n in range(4)]
BATCH, BLOCK = 1024, 20_000


def write_table(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for first in range(0, rows, BLOCK):
            count = min(BLOCK, rows - first)
            columns = {
                n: pyarrow.array(rng.normal(size=count).round(4), mask=rng.random(count) < 0.01) for n in NUMBERS
            }
            columns |= {name: np.char.add("v", rng.integers(0, 50, count).astype(str)) for name in CATEGORIES}
            table = pyarrow.table({**columns, "label": rng.integers(0, 10, count)})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not first))
    return path


def module(table: Path, **arguments: Any) -> LazyDataModule:
    source = {"name": "table", "root": table, "features": NUMBERS + CATEGORIES, "label": "label", "standardize": True}
    return LazyDataModule(source, split={"val": 0, "test": 0}, batch_size=BATCH, cache_dir=table.parent, **arguments)


def convert(table: Path) -> tuple[float, float]:
    """The seconds that converting, splitting and fitting take, and the most MB of anonymous memory that they add."""
    peak, started = Peak(), time.perf_counter()
    module(table).train_dataloader()
    return time.perf_counter() - started, peak.rise


def rate(loader: Iterable[Any], seconds: float) -> float:
    rows, started = 0, time.perf_counter()
    while (wall := time.perf_counter() - started) < seconds:
        rows += sum(len(labels) for _, labels in loader)
    return rows / wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        tables = [write_table(Path(folder, f"{rows}.csv"), rows) for rows in (args.rows // 5, args.rows)]
        for table in tables:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                seconds, memory = fresh.submit(convert, table).result()
            size = table.stat().st_size / 1e6
            print(f"{int(table.stem):>9,} rows, {size:,.0f} MB: ready in {seconds:.1f} s, {memory:.0f} MB of memory")

        ours = module(tables[0]).train_dataloader()
        rows = TensorDataset(*(torch.cat(part) for part in zip(*ours, strict=True)))
        loaders = {
            "Dataset, no workers": DataLoader(rows, BATCH, shuffle=True),
            "Dataset, 2 workers": DataLoader(rows, BATCH, shuffle=True, num_workers=2, persistent_workers=True),
            f"ours, by default ({ours.num_workers} workers)": ours,
            "ours, num_workers=2": module(tables[0], num_workers=2).train_dataloader(),
        }
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(args.turns):
            for name, loader in loaders.items():
                rate(loader, 0.001)
                rates[name].append(rate(loader, 0.5))
                # Lets its workers finish prefetching.
                time.sleep(0.2)
    best = max(statistics.median(measured) for name, measured in rates.items() if name.startswith("Dataset"))
    for name, measured in rates.items():
        median = statistics.median(measured)
        print(f"{name:<30} {median:>11,.0f} rows/s ({min(measured):,.0f}-{max(measured):,.0f})  {median / best:.1f}x")


if __name__ == "__main__":
    main()
