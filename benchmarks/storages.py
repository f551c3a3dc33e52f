"""Build rate, size on disk and read rate of each storage and codec, and a build against one uncached epoch."""

import itertools
import logging
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import baselines
from harness import photo_arguments, repeat_photos
from PIL import Image

from lightning_lazydata import LazyDataModule

STORAGES = ("memmap", "hdf5", "lmdb", "pt", "webdataset", "files")
CODECS = ("raw", "png", "jpeg", "float16")
# float16 leaves integer images as they are, so it is given floats.
FLOATS = {
    "fixed": {"SmallestMaxSize": {"max_size": baselines.STORED, "interpolation": 3}, "ToFloat": {}},
    "train": {"RandomResizedCrop": {"size": [baselines.CROP, baselines.CROP]}, "HorizontalFlip": {}},
    "eval": {"CenterCrop": {"height": baselines.CROP, "width": baselines.CROP}},
    "normalize": "imagenet",
}
LARGE_WIDTH, LARGE_COUNT = 3000, 256


def seconds(work: Callable[[], Any]) -> float:
    # Flush earlier writes and deletions first, so that they are not timed.
    os.sync()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def module(root: Path, cache: Path, workers: int, **arguments: Any) -> LazyDataModule:
    """A DataModule with an empty cache."""
    shutil.rmtree(cache, ignore_errors=True)
    sizes = {"split": {"val": 0, "test": 0}, "batch_size": baselines.BATCH, "num_workers": workers, "executor": workers}
    return LazyDataModule(root, cache_dir=cache, **sizes, **arguments)


def epoch(loader: Any) -> Callable[[], int]:
    return lambda: sum(1 for _ in loader)


def choices() -> Iterator[tuple[str, dict[str, Any]]]:
    for codec, storage in itertools.product(CODECS, STORAGES):
        yield (
            f"{storage}, {codec}",
            {"storage": storage, "codec": codec} | ({"pipeline": FLOATS} if codec == "float16" else {}),
        )
    for compression in ("lzf", "gzip"):
        yield f"hdf5 {compression}, raw", {"storage": {"name": "hdf5", "compression": compression}}


def table(root: Path, cache: Path, count: int, workers: int) -> None:
    print(f"{count:,} photos, {workers} workers\n{'':<22}{'built/s':>9}{'kB each':>9}{'read/s':>9}")
    for name, arguments in choices():
        dm = module(root, cache, workers, **arguments)
        building = seconds(dm.prepare_data)
        size = sum(path.stat().st_blocks * 512 for path in cache.rglob("*"))
        one_epoch = epoch(dm.train_dataloader())
        one_epoch()
        reading = statistics.median(seconds(one_epoch) for _ in range(3))
        print(f"{name:<22}{count / building:>9,.0f}{size / count / 1000:>9,.0f}{count / reading:>9,.0f}", flush=True)


def payoff(name: str, root: Path, cache: Path, workers: int, turns: int) -> None:
    """Compares a build with one uncached epoch. Only the build's time includes listing files and starting workers."""
    uncached = epoch(baselines.image_folder(root, workers))
    uncached()
    pairs = [(seconds(module(root, cache, workers).prepare_data), seconds(uncached)) for _ in range(turns)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios = [build / baseline for build, baseline in pairs]
    print(
        f"{name}: raw build {ours:.2f} s, ImageFolder epoch {theirs:.2f} s, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    )


def enlarged(root: Path, target: Path) -> Path:
    target.mkdir()
    for path in sorted(root.rglob("*.jpg"))[:16]:
        with Image.open(path) as photo:
            photo.resize((LARGE_WIDTH, photo.height * LARGE_WIDTH // photo.width)).save(target / path.name, quality=90)
    return repeat_photos(target, target.with_name("large photos"), LARGE_COUNT, None)


def main() -> None:
    parser = photo_arguments(__doc__)
    parser.add_argument("--only", choices=("payoff", "table"))
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        root = repeat_photos(options.folder, Path(scratch, "photos"), options.count, options.width)
        cache = Path(scratch, "cache")
        if options.only != "table":
            payoff(f"{options.count:,} photos", root, cache, options.workers, options.turns)
            large = enlarged(root, Path(scratch, "enlarged"))
            payoff(f"{LARGE_COUNT} enlarged to {LARGE_WIDTH} wide", large, cache, options.workers, options.turns)
        if options.only != "payoff":
            table(root, cache, options.count, options.workers)


if __name__ == "__main__":
    main()
