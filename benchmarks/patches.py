"""A worker's memory when it cuts patches from huge images with masks.

python benchmarks/patches.py

The figure is the most anonymous memory that the worker held while it served 40 training batches of 8, less what it
held at its start. Pages of the mapped cache are not counted: they are shared, and the system can drop them. Linux only.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import LazyDataModule, LazyDataWarning

BATCHES, BATCH_SIZE = 40, 8
GROWTH = multiprocessing.get_context("fork").RawValue("q", 0)


def anonymous_bytes() -> int:
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def watch(worker: int) -> None:
    start = anonymous_bytes()

    def sample() -> None:
        while True:
            GROWTH.value = max(GROWTH.value, anonymous_bytes() - start)
            time.sleep(0.001)

    threading.Thread(target=sample, daemon=True).start()


def draw(folder: Path, side: int) -> dict[str, Any]:
    """Writes two RGB images and their masks as npy files, and returns their source's config."""
    for name, shape, values in (("image", (side, side, 3), 256), ("mask", (side, side), 4)):
        array = np.lib.format.open_memmap(folder / f"{name}{side}.npy", "w+", np.uint8, (2, *shape))
        array[0] = np.random.default_rng(0).integers(0, values, shape[1:], np.uint8)
        array[1] = array[0, 0, ::-1]
    return {"name": "arrays", "root": folder, "image": f"image{side}.npy", "mask": f"mask{side}.npy"}


def growth(source: dict[str, Any], patch: int, storage: str, batches: int) -> int:
    GROWTH.value = 0
    dm = LazyDataModule(
        source,
        patches=patch,
        split={"val": 0, "test": 0},
        storage=storage,
        cache_dir=source["root"] / "cache",
        batch_size=BATCH_SIZE,
        samples_per_epoch=batches * BATCH_SIZE,
        num_workers=1,
        multiprocessing_context="fork",
        persistent_workers=False,
        worker_init_fn=watch,
    )
    for images, masks in dm.train_dataloader():
        assert images.shape[2:] == masks.shape[1:] == (patch, patch)
    return int(GROWTH.value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--side", type=int, default=10_000)
    side = parser.parse_args().side
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", LazyDataWarning)
    print("| Image | Image and mask | Patch | Storage | Worker's growth |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        sources = {length: draw(Path(folder), length) for length in (side // 5, side)}
        small, large = side // 40, side // 10
        for length, patch, storage in (
            (side // 5, small, "memmap"),
            (side, small, "memmap"),
            (side, large, "memmap"),
            # A control: with no cache, each patch reads its whole image, and the figure must show it.
            (side, small, "none"),
        ):
            grown = growth(sources[length], patch, storage, 1 if storage == "none" else BATCHES)
            print(f"| {length:,}² | {4 * length**2 / 1e6:.0f} MB | {patch:,}² | {storage} | {grown / 1e6:.1f} MB |")


if __name__ == "__main__":
    main()
