"""Epochs from a cache on a slowed disk, with and without `local_cache_dir`, against the same cache at full speed.

The slow disk is imitated: each record that is read from it, and each file that is copied, waits for its latency and
its bytes. Nothing of it is kept in memory, as when the data is larger than RAM. Each turn stages into a new folder.
"""

import itertools
import logging
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from harness import photo_arguments, repeat_photos

from lightning_lazydata import LazyDataModule
from lightning_lazydata.samples import stored
from lightning_lazydata.shards.reader import ShardReader


def slow_down(folder: Path, latency: float, rate: float) -> None:
    """Slows every read of shards below this folder, in this process and those that it forks."""
    read, copy = ShardReader.read, shutil.copyfile

    def slow_read(self: Any, shard: int, row: int) -> Any:
        record = read(self, shard, row)
        if not hasattr(self, "is_slow"):
            self.is_slow = self.locator.files()[0][0].is_relative_to(folder)
        if self.is_slow:
            time.sleep(latency + sum(array.nbytes for array in record.values()) / rate)
        return record

    def slow_copy(original: Path, target: Path) -> Any:
        time.sleep(latency + original.stat().st_size / rate)
        return copy(original, target)

    ShardReader.read, shutil.copyfile = slow_read, slow_copy
    # Its advice to the kernel reads no record, but would be charged for each.
    stored.will_need = lambda arrays: None


def epochs(root: Path, workers: int, count: int, **arguments: Any) -> list[float]:
    """Seconds to the first batch, and for each epoch."""
    started = time.perf_counter()
    dm = LazyDataModule(root, split={"val": 0, "test": 0}, num_workers=workers, **arguments)
    loader, ends, first = dm.train_dataloader(), [started], []
    for _ in range(count):
        arrivals = [time.perf_counter() for _ in loader]
        ends.append(arrivals[-1])
        first.append(arrivals[0] - started)
    for thread in threading.enumerate():
        if thread.name == "lazydata-staging":
            thread.join()
    return [first[0], *(end - start for start, end in itertools.pairwise(ends))]


def main() -> None:
    parser = photo_arguments(__doc__)
    parser.add_argument("--latency-ms", type=float, default=2.0)
    parser.add_argument("--mb-a-second", type=float, default=200.0, help="for each reader")
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        fast, slow, local = (Path(name, part) for part in ("fast", "slow", "local"))
        root = repeat_photos(options.folder, Path(name, "photos"), options.count, options.width)
        # The time stamps of younger files are not trusted.
        time.sleep(2)
        LazyDataModule(root, cache_dir=fast).prepare_data()
        shutil.copytree(fast, slow)
        slow_down(slow, options.latency_ms / 1e3, options.mb_a_second * 1e6)
        ways: dict[str, dict[str, Path]] = {
            "local cache": {"cache_dir": fast},
            "slow disk": {"cache_dir": slow},
            "slow disk, staged": {"cache_dir": slow, "local_cache_dir": local},
        }
        times: dict[str, list[list[float]]] = {way: [] for way in ways}
        for _ in range(options.turns):
            shutil.rmtree(local, ignore_errors=True)
            for way, arguments in ways.items():
                times[way].append(epochs(root, options.workers, 2, **arguments))
        medians = {way: list(map(statistics.median, zip(*turns, strict=True))) for way, turns in times.items()}
        for way, (first_batch, first, second) in medians.items():
            seconds, ratio = [turn[2] for turn in times[way]], second / medians["local cache"][2]
            print(
                f"{way:<18} first batch {first_batch:.2f} s, epoch 1 {first:.2f} s, epoch 2 {second:.2f} s "
                f"({min(seconds):.2f}-{max(seconds):.2f}), {ratio:.2f} times the local cache's"
            )


if __name__ == "__main__":
    main()
