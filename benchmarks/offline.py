"""The speed of an epoch with ElasticTransform offline, against one without it and one with it live.

python benchmarks/offline.py

Images are 256x256 noise, cropped to 224 and flipped, as uint8. The loaders take turns, and each figure is the median of
its epochs after a first round through all copies.
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import albumentations as A
import numpy as np

from lightning_lazydata import LazyDataModule, Pipeline


def loader(images: np.ndarray, folder: str, workers: int, **stages: Any) -> Any:
    train = [*stages.pop("live", ()), A.RandomResizedCrop((224, 224)), A.HorizontalFlip()]
    dm = LazyDataModule(
        {"name": "arrays", "image": images},
        pipeline=Pipeline(fixed=[A.Resize(256, 256)], train=train, normalize=None, **stages),
        split={"val": 0, "test": 0},
        cache_dir=Path(folder),
        batch_size=32,
        num_workers=workers,
        as_dict=True,
    )
    dm.prepare_data()
    return dm.train_dataloader()


def speed(batches: Any) -> float:
    started = time.perf_counter()
    return sum(len(batch["index"]) for batch in batches) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("images", 768), ("copies", 4), ("epochs", 40), ("workers", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    images = np.random.default_rng(0).integers(0, 256, (given.images, 256, 256, 3), np.uint8)
    elastic = [A.ElasticTransform(p=1)]
    with tempfile.TemporaryDirectory() as folder:
        plain = loader(images, folder, given.workers)
        started = time.perf_counter()
        offline = loader(images, folder, given.workers, offline=elastic, copies=given.copies)
        built = time.perf_counter() - started
        rounds = [(speed(plain), speed(offline)) for _ in range(given.copies + given.epochs)][given.copies :]
        live = speed(loader(images, folder, given.workers, live=elastic))
    without, with_copies = map(statistics.median, zip(*rounds, strict=True))
    print("| ElasticTransform | Images/s | Time of an epoch |\n|---|--:|--:|")
    for name, rate in (("None", without), (f"Offline, {given.copies} copies", with_copies), ("Live, one epoch", live)):
        print(f"| {name} | {rate:,.0f} | {without / rate:.2f} |")
    print(f"\nBuilding {given.images * given.copies:,} copies took {built:.1f} s.")


if __name__ == "__main__":
    main()
