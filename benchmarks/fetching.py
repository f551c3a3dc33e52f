"""How much an epoch fetches of an export that is larger than the cache.

python benchmarks/fetching.py

The export lies behind a local:// URL, so it is fetched as from a server. The figures are counts, not times.
"""

import logging
import tempfile
import warnings
from collections.abc import Mapping
from itertools import islice
from typing import IO, Any

import numpy as np

from lightning_lazydata import LazyDataModule, LazyDataWarning, Pipeline
from lightning_lazydata.shards.format import size_in
from lightning_lazydata.shards.transfer import ExportLocation
from lightning_lazydata.sources import Index, Source

COUNT, BATCH_SIZE = 1 << 17, 64
# The shuffle, the share of the export that the cache holds, and the batches that are read.
CASES = ((True, 1.01, None), ("shards", 0.25, None), (False, 0.05, None), (True, 0.25, 20))


class Tiles(Source):
    """Synthetic samples of 8 kB, so that a shard is one run of shuffle="shards", as it is for photos."""

    def scan(self) -> Index:
        return Index(map(str, range(COUNT)))

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {"image": np.full(2048, int(row["key"]), np.int32).view(np.uint8).reshape(64, 128, 1)}


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore", LazyDataWarning)
    fetched: list[int] = []
    fetch = ExportLocation.fetch

    def counted(place: ExportLocation, name: str, file: IO[bytes] | None) -> None:
        fetched.append(0 if name.endswith(".index") else size_in(name))
        fetch(place, name, file)

    with tempfile.TemporaryDirectory() as folder:
        arguments: dict[str, Any] = {"pipeline": Pipeline(normalize=None), "split": {"val": 0, "test": 0}}
        size = LazyDataModule(Tiles(), storage="none", cache_dir=folder, **arguments).export(f"{folder}/out").bytes
        ExportLocation.fetch = counted  # type: ignore[assignment]
        print(f"{COUNT:,} samples, {size / 1e9:.2f} GB")
        for shuffle, share, batches in CASES:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
                source = {"name": "exported", "root": f"local://{folder}/out", "cache_gb": share * size / 1e9}
                dm = LazyDataModule(source, shuffle=shuffle, batch_size=BATCH_SIZE, num_workers=0, cache_dir=cache)
                fetched.clear()
                read = sum(map(len, islice(dm.train_dataloader(), batches)))
                ratio = sum(fetched) / (size * read / COUNT)
                print(f"shuffle={shuffle!s:<6} cache {share:4.0%}: fetched {ratio:5.1f} x the {read:,} samples' size")


if __name__ == "__main__":
    main()
