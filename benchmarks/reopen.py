"""Time and memory to reopen a finished cache, with the listing of the files, the freshness check and the split.

The files and their caches are made in the folder once, and kept: a million take over 4 GB and several minutes.

With --updates, it instead compares a cache that grew by many small updates with a fresh one of the same files.
"""

import argparse
import gc
import io
import logging
import multiprocessing
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from lightning_lazydata import LazyDataModule

CLASSES = 100
# The time stamps of files younger than this are not trusted.
SETTLE_S = 2
FILES_AN_UPDATE = 32


def write_files(root: Path, numbers: range) -> None:
    """Writes tiny images, each with unique last bytes. Reopening reads only three, so their size does not matter."""
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    for label in range(CLASSES):
        (folder := root / f"class{label:03d}").mkdir(parents=True, exist_ok=True)
        for number in numbers[(label - numbers.start) % CLASSES :: CLASSES]:
            if not (file := folder / f"photo_{number:08d}.jpg").exists():
                file.write_bytes(image.getvalue() + b"%d" % number)


def make_files(root: Path, count: int) -> None:
    write_files(partial := root.with_suffix(".partial"), range(count))
    partial.rename(root)
    time.sleep(SETTLE_S)


def _memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def open_cache(root: Path, rescan: bool) -> tuple[float, float, int]:
    """Opens the cache in a new process. Returns the seconds taken, the CPU's, and the peak rise in resident memory."""
    before, started = _memory("VmRSS"), time.perf_counter()
    dm = LazyDataModule(root, pipeline="plain", cache_dir=root.with_suffix(".cache"), rescan=rescan)
    dm.prepare_data()
    dm.setup("fit")
    return time.perf_counter() - started, time.process_time(), _memory("VmHWM") - before


def in_new_process(root: Path, rescan: bool = True) -> tuple[float, float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(open_cache, root, rescan).result()


def cpu_seconds(root: Path, cache: Path) -> float:
    """The CPU time of opening this cache, and bringing it up to date."""
    gc.collect()
    started = time.process_time()
    dm = LazyDataModule(root, pipeline="plain", cache_dir=cache)
    dm.prepare_data()
    dm.setup("fit")
    return time.process_time() - started


def after_updates(folder: Path, updates: int, turns: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    root, caches = folder / "files", {name: folder / name for name in ("fresh", "updated")}
    # Nearly all objects are the libraries', which would otherwise be gone through at each collection.
    gc.freeze()
    for count in range(CLASSES, CLASSES + FILES_AN_UPDATE * updates + 1, FILES_AN_UPDATE):
        write_files(root, range(count))
        cpu_seconds(root, caches["updated"])
    time.sleep(SETTLE_S)
    # The first turn builds the fresh cache, and saves the last stamps.
    rounds = [[cpu_seconds(root, cache) for cache in caches.values()] for _ in range(1 + turns)][1:]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for (name, cache), took in zip(caches.items(), medians, strict=True):
        shards, indexes = (len(list(cache.glob(pattern))) for pattern in ("*/shards/*.rows.npy", "*/indexes/*"))
        print(
            f"{name}: {count:,} files, {shards:,} shards, {indexes:,} indexes; {took * 1e3:.0f} ms of CPU, "
            f"{took / medians[0]:.2f} times the fresh cache's"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a scratch folder")
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--turns", type=int, default=3, help="0 only makes the files and caches")
    parser.add_argument("--updates", type=int, help=f"how many times {FILES_AN_UPDATE} files are added")
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    if options.updates:
        after_updates(options.folder.absolute() / "updates", options.updates, options.turns)
        return
    for count in options.counts:
        root = options.folder.absolute() / str(count)
        if not root.exists():
            make_files(root, count)
        in_new_process(root)
        for rescan in (True, False) if options.turns else ():
            times, cpu, rises = zip(*(in_new_process(root, rescan) for _ in range(options.turns)), strict=True)
            took, rise = statistics.median(times), statistics.median(rises)
            print(
                f"{count:>9,} files, rescan={rescan}: {took:.2f} s ({min(times):.2f}-{max(times):.2f}), "
                f"{statistics.median(cpu):.2f} s of CPU, {took / count * 1e6:.1f} us a file; peak memory "
                f"+{rise / 1e6:.0f} MB, {rise / count:.0f} B a file"
            )


if __name__ == "__main__":
    main()
