"""Times the `imagenet` preset through each interface and storage, beside the default one and torchvision's ImageFolder.

All run in this one process, on one thread, and give normalized float32 in batches of 32. They take turns, and each
figure is the median of its turns in CPU microseconds a photo.
"""

import gc
import itertools
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness import photo_arguments, repeat_photos

# isort: split
import albumentations as A
import baselines
import cv2
import psutil
import torch
from every_recipe import BATCH, cpu_a_sample
from lines import evict
from torch.utils.data import DataLoader, default_collate

from lightning_lazydata import LazyDataModule, Pipeline

COLD_BATCHES = 4
DEFAULT, PEER = "The default: `memmap`", "`ImageFolder`"


def module(photos: Path, cache: Path, **arguments: Any) -> LazyDataModule:
    options = {"split": {"val": 0, "test": 0}, "batch_size": BATCH, "num_workers": 0, "executor": 0}
    dm = LazyDataModule(photos, cache_dir=cache, **{"pipeline": "imagenet"} | options | arguments)
    dm.prepare_data()
    return dm


class FirstEpochs:
    """Each pass lists the photos, builds a cache from nothing and reads an epoch from it."""

    def __init__(self, photos: Path, scratch: Path) -> None:
        self._photos, self._scratch = photos, scratch

    def __iter__(self) -> Iterator[Any]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as cache:
            yield from module(self._photos, Path(cache)).train_dataloader()


def ways_in(photos: Path, scratch: Path) -> dict[str, Iterable[Any]]:
    def loader(**arguments: Any) -> Iterable[Any]:
        return module(photos, scratch / "cache", **arguments).train_dataloader()

    return {
        DEFAULT: loader(),
        **{f"`{storage}`": loader(storage=storage) for storage in ("hdf5", "pt", "webdataset", "lmdb", "files")},
        **{f"`codec={codec}`": loader(codec=codec) for codec in ("jpeg", "png")},
        "A `collate_fn`": loader(collate_fn=default_collate),
        "`dm.dataset` in a `DataLoader`": DataLoader(module(photos, scratch / "cache").dataset("train"), BATCH, True),
        "`storage=none`": loader(storage="none"),
        "The first epoch, with its build": FirstEpochs(photos, scratch),
        PEER: DataLoader(baselines.image_folder(photos, 1).dataset, BATCH, shuffle=True),
    }


def stored_bytes(photos: Path, cache: Path, codec: str) -> float:
    """The size of a cached photo."""
    count = len(module(photos, cache, codec=codec).keys("train"))
    return sum(path.stat().st_size for path in cache.glob("*/shards/*")) / count


def cold_bytes(photos: Path, cache: Path, **arguments: Any) -> float:
    """The bytes read from the disk for each that is used, by the first batches from a cold cache."""
    module(photos, cache, **arguments)
    # Pages that are mapped cannot be evicted.
    gc.collect()
    evict(*(path for path in cache.glob("*/shards/**/*") if path.is_file()))
    loader, process = module(photos, cache, **arguments).train_dataloader(), psutil.Process()
    before = process.io_counters().read_bytes
    used = sum(images.numel() for images, _ in itertools.islice(loader, COLD_BATCHES))
    return (process.io_counters().read_bytes - before) / used


def cold_reads(photos: Path, scratch: Path) -> dict[str, float]:
    def squares(side: int) -> Pipeline:
        return Pipeline(fixed=[A.Resize(side, side)], normalize=None)

    cases = {f"`{name}`": {"storage": name, "pipeline": squares(256)} for name in ("memmap", "lmdb", "files")}
    cases["Patches of 128 from 1,024"] = {"pipeline": squares(1024), "patches": 128}
    return {name: cold_bytes(photos, scratch / f"cold{at}", **case) for at, (name, case) in enumerate(cases.items())}


def main() -> None:
    parser = photo_arguments(__doc__)
    parser.set_defaults(count=640, turns=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        photos = repeat_photos(options.folder, Path(scratch, "photos"), options.count, options.width)
        ways = ways_in(photos, Path(scratch))
        times = dict(zip(ways, cpu_a_sample(list(ways.values()), options.count, options.turns), strict=True))
        sizes = {codec: stored_bytes(photos, Path(scratch, codec), codec) for codec in ("raw", "jpeg", "png")}
        cold = cold_reads(photos, Path(scratch))
    print("| Way in | CPU µs | Cost against the default | Lead on `ImageFolder` |\n|---|--:|--:|--:|")
    for name, cpu in times.items():
        print(f"| {name} | {cpu:,.0f} | {cpu / times[DEFAULT]:.1f} | {times[PEER] / cpu:.1f} |")
    print("\nA cached photo takes", ", ".join(f"{size / 1e3:.0f} kB as {codec}" for codec, size in sizes.items()))
    print("\n| From a cold disk | Bytes read for each used |\n|---|--:|")
    for name, ratio in cold.items():
        print(f"| {name} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
