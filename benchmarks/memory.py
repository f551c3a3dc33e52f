"""Anonymous memory per worker, after each epoch, on a small and a large folder, beside torchvision's ImageFolder.

The data is synthetic: 4x4 images in 1,000 class folders, with names as long as ImageNet's. No two files are alike, so
the cache holds a record for each. Linux only. A million files take 4 GB of disk.
"""

import argparse
import itertools
import multiprocessing
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from usage import memory_mb

CLASSES, BATCH = 1000, 256
LOADERS = ("lazydata", "ImageFolder")


def draw_folder(root: Path, count: int) -> Path:
    """Writes the synthetic images, unless an earlier run finished them."""
    if not (finished := root / ".finished").exists():
        for label in range(min(CLASSES, count)):
            (folder := root / f"n{label:08d}").mkdir(parents=True, exist_ok=True)
            for number in range(label, count, CLASSES):
                with open(f"{folder}/{folder.name}_{number:07d}.ppm", "wb", buffering=0) as file:
                    file.write(b"P6 4 4 255\n" + number.to_bytes(4) * 12)
        finished.touch()
    return root


def loader_of(loader_name: str, root: Path, **options: Any) -> Iterable[Any]:
    if loader_name == "lazydata":
        from lightning_lazydata import LazyDataModule

        cache = root.with_name(f"{root.name}-cache")
        split = {"val": 0, "test": 0}
        return LazyDataModule(root, split=split, pipeline="plain", cache_dir=cache, **options).train_dataloader()
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    # Its workers grow by touching the list of samples. Decoding them as well would only make the benchmark slow.
    return DataLoader(ImageFolder(root, loader=len), shuffle=True, **options)


def measure(loader_name: str, root: Path, start: str, workers: int, epochs: int) -> tuple[list[float], float]:
    """The anonymous MB of the largest worker after each epoch, and of this process at the end."""
    # This process was itself spawned, which would otherwise decide how the cache's builders start.
    multiprocessing.set_start_method(start, force=True)
    loader = loader_of(loader_name, root, batch_size=BATCH, num_workers=workers, persistent_workers=True)
    after = []
    for _ in range(epochs):
        for _ in loader:
            pass
        after.append(max(memory_mb(process=worker.pid) for worker in multiprocessing.active_children()))
    return after, memory_mb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--contestants", nargs="+", choices=LOADERS, default=LOADERS)
    parser.add_argument("--start", nargs="+", choices=("fork", "spawn", "forkserver"), default=["fork", "spawn"])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which the images and caches stay for the next run")
    options = parser.parse_args()
    print(f"Anonymous MB, {options.workers} workers, batches of {BATCH}")
    print(f"{'loader':<13}{'start':<11}{'samples':>10}{'main':>8}   largest worker after each epoch")
    with tempfile.TemporaryDirectory() as scratch:
        for loader_name, start, count in itertools.product(options.contestants, options.start, options.counts):
            root = draw_folder((options.keep or Path(scratch)) / str(count), count)
            # A new process for each, so that no worker inherits what an earlier measurement left.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                after, main_mb = fresh.submit(
                    measure, loader_name, root, start, options.workers, options.epochs
                ).result()
            figures = "".join(f"{mb:8.1f}" for mb in after)
            print(f"{loader_name:<13}{start:<11}{count:>10,}{main_mb:8.1f}{figures}", flush=True)


if __name__ == "__main__":
    main()
