"""A batch from a cold cache reads its own pixels from the disk, and not their neighbours."""

import os
import sys

import numpy as np
import psutil
import pytest
from support.pipelines import noises, serve

from lightning_lazydata import Pipeline
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.sampling.batch_sampler import BatchRequest


def bytes_read():
    return psutil.Process().io_counters().read_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="evicts pages as only Linux can")
@pytest.mark.parametrize(
    ("count", "side", "arguments", "most"),
    [
        (400, 96, {"storage": "memmap"}, 1.5),
        (400, 96, {"storage": "lmdb"}, 1.5),
        # The rows of a window are read whole, and it has a quarter of their width.
        (25, 384, {"storage": "memmap", "patches": 96}, 4.5),
    ],
)
def test_a_cold_batch_reads_little_more_than_it_uses(tmp_path, count, side, arguments, most):
    dm = serve(noises(count, side, side), Pipeline(normalize=None), **arguments)
    dataset, rows = dm.dataset("train"), np.arange(0, 400, 50)
    samples = dataset.collator.samples
    for row in rows:
        samples.read(int(row))
    for path in (tmp_path / "cache").glob("*/shards/*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = bytes_read()
    # One record that comes from the disk shows that the cache is cold.
    samples.read(399)["image"].sum()
    if (cold := bytes_read()) == before:
        pytest.skip("this file system keeps its files in memory")
    batch = dataset.collator.batch(BatchRequest.once(rows), dataset.image_format, Allocator())
    assert 0 < bytes_read() - cold < most * batch["image"].numel()
