"""Each process's peak memory with `patches` on huge scenes, and how long they take to prepare and to read.

python benchmarks/patches.py

It draws a tiled TIFF of 23,000 pixels a side with its mask, and two HDF5 scenes of 430 MB with theirs. A new process
then prepares each, and has one worker serve training and evaluation batches of 8 windows of 256. `Resident` is the
system's own peak. `Anonymous` leaves out mapped files, such as torch's code, which processes share and the system can
drop; it is sampled every 5 ms. Linux only.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tifffile
from usage import memory_mb

from lightning_lazydata import LazyDataModule

BATCHES, BATCH_SIZE, TILE = 40, 8, 256
#: The peak resident and anonymous MB of the main process, and then of a worker.
PEAKS = multiprocessing.get_context("fork").RawArray("d", 4)
MEASURED = threading.Event()
TIFF = {"name": "segmentation", "root": "tiff"}
CHUNKED, CONTIGUOUS = (
    {"name": "arrays", "root": name, "image": "image", "mask": "mask"} for name in ("chunked.h5", "contiguous.h5")
)
CASES = {
    "Tiled TIFF": (TIFF, {}),
    "Tiled TIFF, foreground": (TIFF, {"patches": {"size": TILE, "foreground": 0.5}}),
    "Tiled TIFF, storage none": (TIFF, {"storage": "none"}),
    "HDF5 in gzip chunks": (CHUNKED, {}),
    "HDF5, contiguous": (CONTIGUOUS, {}),
}


def memory() -> tuple[float, float]:
    return memory_mb("VmHWM"), memory_mb()


def watch(worker: int = -1) -> None:
    def sample() -> None:
        while not MEASURED.is_set():
            for at, size in enumerate(memory(), 2 * (worker + 1)):
                PEAKS[at] = max(PEAKS[at], size)
            time.sleep(0.005)

    threading.Thread(target=sample, daemon=True).start()


def tiles(side: int, mask: bool) -> Iterator[np.ndarray]:
    """Tiles of noise that deflates to about half, or of a mask in which one tile in fifty has a class."""
    noise = np.random.default_rng(0).integers(0, 16, (TILE, TILE, 3), np.uint8)
    for number in range((-(-side // TILE)) ** 2):
        yield np.full((TILE, TILE), number % 50 == 0, np.uint8) if mask else noise + number % 200


def draw(folder: Path, tiff_side: int, side: int) -> None:
    for name, bands in (("image", (3,)), ("mask", ())):
        (path := folder / f"tiff/{name}s/scene.tif").parent.mkdir(parents=True)
        options: Any = {"tile": (TILE, TILE), "compression": "zlib", "compressionargs": {"level": 1}}
        tifffile.imwrite(path, tiles(tiff_side, not bands), shape=(tiff_side, tiff_side, *bands), dtype="u1", **options)
        count = -(-side // TILE)
        whole = np.array(list(tiles(side, not bands))).reshape(count, count, TILE, TILE, *bands).swapaxes(1, 2)
        whole = whole.reshape(count * TILE, count * TILE, *bands)[:side, :side]
        chunked = {"chunks": (1, TILE, TILE, *bands), "compression": 1}
        for source, options in ((CHUNKED, chunked), (CONTIGUOUS, {})):
            with h5py.File(folder / source["root"], "a") as file:
                scenes = file.create_dataset(name, (2, *whole.shape), "u1", **options)
                scenes[0] = scenes[1] = whole


def serve(loader: Any) -> float:
    """Takes some batches, and returns the windows a second."""
    started = time.perf_counter()
    for images, masks in itertools.islice(loader, BATCHES):
        assert images.shape[2:] == masks.shape[1:] == (TILE, TILE)
    return BATCHES * BATCH_SIZE / (time.perf_counter() - started)


def measure(folder: Path, case: str) -> list[float]:
    """The MB after the imports and at the peaks, the seconds to prepare, and training windows a second."""
    source, arguments = CASES[case]
    at_start = memory()
    watch()
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        dm = LazyDataModule(
            source | {"root": folder / source["root"]},
            **{"patches": TILE} | arguments,
            split={"val": 0, "test": 0},
            cache_dir=cache,
            batch_size=BATCH_SIZE,
            num_workers=1,
            multiprocessing_context="fork",
            persistent_workers=False,
            worker_init_fn=watch,
        )
        started = time.perf_counter()
        dm.prepare_data()
        preparing = time.perf_counter() - started
        serve(dm.train_dataloader())
        serve(dm.dataloader("train", "eval"))
        # Watching the memory slows a worker, so speed has a pass of its own.
        MEASURED.set()
        speed = serve(dm.train_dataloader())
    return [*at_start, *PEAKS, preparing, speed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiff-side", type=int, default=23_000)
    parser.add_argument("--hdf5-side", type=int, default=12_000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    if given.measure:
        print(json.dumps(measure(Path(given.measure[0]), given.measure[1])))
        return
    print("| Scenes | After imports | Main: resident, anonymous | Worker: resident, anonymous | Prepare | Windows/s |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        draw(Path(folder), given.tiff_side, given.hdf5_side)
        for case in CASES:
            figures = json.loads(subprocess.check_output([sys.executable, __file__, "--measure", folder, case]))
            row = "| {} | {:.0f}, {:.0f} MB | {:.0f}, {:.0f} MB | {:.0f}, {:.0f} MB | {:.1f} s | {:.0f} |"
            print(row.format(case, *figures), flush=True)


if __name__ == "__main__":
    main()
