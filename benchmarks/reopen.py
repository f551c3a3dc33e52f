"""Time and memory to reopen a finished cache, with the listing of the files, the freshness check and the split.

The files and their caches are made in the folder once, and kept: a million take over 4 GB and several minutes.
"""

import io
import logging
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import arguments
from PIL import Image
from tables import report
from usage import memory_mb

from lightning_lazydata import LazyDataModule

CLASSES = 100
# The time stamps of files younger than this are not trusted.
SETTLE_S = 2


def make_files(root: Path, count: int) -> None:
    """Writes tiny images, each with unique last bytes. Reopening reads only three, so their size does not matter."""
    image, unfinished = io.BytesIO(), root.with_suffix(".partial")
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    for label in range(CLASSES):
        (folder := unfinished / f"class{label:03d}").mkdir(parents=True, exist_ok=True)
        for number in range(label, count, CLASSES):
            (folder / f"photo_{number:08d}.jpg").write_bytes(image.getvalue() + b"%d" % number)
    unfinished.rename(root)
    time.sleep(SETTLE_S)


def open_cache(root: Path, rescan: bool) -> tuple[float, float]:
    """The seconds that opening takes, and the peak rise in resident memory, in MB."""
    before, started = memory_mb("VmRSS"), time.perf_counter()
    dm = LazyDataModule(root, pipeline="plain", cache_dir=root.with_suffix(".cache"), rescan=rescan)
    dm.prepare_data()
    dm.setup("fit")
    return time.perf_counter() - started, memory_mb("VmHWM") - before


def in_new_process(root: Path, rescan: bool) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(open_cache, root, rescan).result()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("folder", type=Path, help="a scratch folder")
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    rows = []
    for count in options.counts:
        root = options.folder.absolute() / str(count)
        if not root.exists():
            make_files(root, count)
        # The first start builds the cache.
        in_new_process(root, rescan=True)
        rows.append({"Files": count})
        for rescan, suffix in ((True, ""), (False, " with rescan=False")):
            times, rises = zip(*(in_new_process(root, rescan) for _ in range(options.turns)), strict=True)
            rows[-1][f"Seconds{suffix}"] = statistics.median(times)
            rows[-1][f"Peak MB{suffix}"] = round(statistics.median(rises))
    report({"warm start": rows}, options.json)


if __name__ == "__main__":
    main()
