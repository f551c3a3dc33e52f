"""Time and memory to reopen a finished cache, with the listing of the files, the freshness check and the split.

The files and their caches are made in the folder once, and kept: a million take over 4 GB and several minutes.
"""

import argparse
import io
import logging
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from lightning_lazydata import LazyDataModule

CLASSES = 100


def make_files(root: Path, count: int) -> None:
    """Writes tiny images, each with unique last bytes. Reopening reads only three, so their size does not matter."""
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    partial = root.with_suffix(".partial")
    for label in range(CLASSES):
        (folder := partial / f"class{label:03d}").mkdir(parents=True, exist_ok=True)
        for number in range(label, count, CLASSES):
            if not (file := folder / f"photo_{number:08d}.jpg").exists():
                file.write_bytes(image.getvalue() + b"%d" % number)
    partial.rename(root)
    # The time stamps of files younger than this are not trusted.
    time.sleep(2)


def _memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def open_cache(root: Path) -> tuple[float, int]:
    """Opens the cache. Returns the seconds taken, and the peak rise in resident memory."""
    before, started = _memory("VmRSS"), time.perf_counter()
    dm = LazyDataModule(root, pipeline="plain", cache_dir=root.with_suffix(".cache"))
    dm.prepare_data()
    dm.setup("fit")
    return time.perf_counter() - started, _memory("VmHWM") - before


def in_new_process(root: Path) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(open_cache, root).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a scratch folder")
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--turns", type=int, default=3, help="0 only makes the files and caches")
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    for count in options.counts:
        root = options.folder.absolute() / str(count)
        if not root.exists():
            make_files(root, count)
        in_new_process(root)
        if options.turns:
            times, rises = zip(*(in_new_process(root) for _ in range(options.turns)), strict=True)
            took, rise = statistics.median(times), statistics.median(rises)
            print(
                f"{count:>9,} files: {took:.2f} s ({min(times):.2f}-{max(times):.2f}), {took / count * 1e6:.1f} us a "
                f"file; peak memory +{rise / 1e6:.0f} MB, {rise / count:.0f} B a file"
            )


if __name__ == "__main__":
    main()
