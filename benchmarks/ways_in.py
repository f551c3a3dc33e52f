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

from harness import add_photo_arguments, arguments, repeat_photos

# isort: split
import albumentations as A
import baselines
import cv2
import psutil
import torch
from every_recipe import BATCH, cpu_a_sample
from tables import report
from torch.utils.data import DataLoader, default_collate
from usage import evict

from lightning_lazydata import LazyDataModule, Pipeline

COLD_BATCHES = 4
DEFAULT, PEER = "The default: `memmap`, `raw`", "`ImageFolder`"
CACHES = {
    DEFAULT: {},
    **{f"`storage={storage}`": {"storage": storage} for storage in ("hdf5", "pt", "webdataset", "lmdb", "files")},
    **{f"`codec={codec}`": {"codec": codec} for codec in ("jpeg", "png")},
}


def module(photos: Path, cache: Path, **settings: Any) -> LazyDataModule:
    options = {"split": {"val": 0, "test": 0}, "batch_size": BATCH, "num_workers": 0, "executor": 0}
    dm = LazyDataModule(photos, cache_dir=cache, **{"pipeline": "imagenet"} | options | settings)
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
    """The loaders by name. Each of `CACHES` is built in a folder of that name."""
    default = scratch / DEFAULT
    return {
        **{name: module(photos, scratch / name, **settings).train_dataloader() for name, settings in CACHES.items()},
        "A `collate_fn` that stacks": module(photos, default, collate_fn=default_collate).train_dataloader(),
        "`dm.dataset` in a `DataLoader`": DataLoader(module(photos, default).dataset("train"), BATCH, shuffle=True),
        "`storage=none`": module(photos, default, storage="none").train_dataloader(),
        "The first epoch, with its build": FirstEpochs(photos, scratch),
        PEER: DataLoader(baselines.image_folder(photos, 1).dataset, BATCH, shuffle=True),
    }


def bytes_on_disk(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


def cold_bytes(photos: Path, cache: Path, **settings: Any) -> float:
    """The bytes read from the disk for each that is used, by the first batches from a cold cache."""
    module(photos, cache, **settings)
    # Pages that are mapped cannot be evicted.
    gc.collect()
    evict(*(path for path in cache.glob("*/shards/**/*") if path.is_file()))
    loader, process = module(photos, cache, **settings).train_dataloader(), psutil.Process()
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
    parser = arguments(__doc__)
    add_photo_arguments(parser, count=640)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        photos = repeat_photos(options.folder, Path(scratch, "photos"), options.count, options.width)
        ways = ways_in(photos, Path(scratch))
        times = dict(zip(ways, cpu_a_sample(list(ways.values()), options.count, options.turns), strict=True))
        rows = {
            name: {"Way in": name, "CPU µs a photo": round(cpu), "Lead on `ImageFolder`": times[PEER] / cpu}
            for name, cpu in times.items()
        }
        for name in (*CACHES, PEER):
            folder = photos if name == PEER else Path(scratch, name)
            rows[name]["kB a photo"] = round(bytes_on_disk(folder) / options.count / 1e3)
        cold = cold_reads(photos, Path(scratch))
    cold_rows = [{"From a cold disk": name, "Bytes read for each used": ratio} for name, ratio in cold.items()]
    report({"ways": list(rows.values()), "cold": cold_rows}, options.json)


if __name__ == "__main__":
    main()
