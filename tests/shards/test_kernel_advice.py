import os
import sys

import numpy as np
import psutil
import pytest
from support.common import noise, ready, save_image


@pytest.mark.skipif(sys.platform != "linux", reason="evicts pages as only Linux can")
def test_a_cold_batch_reads_its_own_records_and_not_their_neighbours(tmp_path):
    for number in range(400):
        save_image(tmp_path / "photos" / "a" / f"{number}.bmp", noise(number, 96, 96))
    dm = ready(tmp_path / "photos", pipeline="plain", executor=0)
    shards = [path for path in (tmp_path / "cache").glob("*/shards/*.npy") if not path.name.endswith(".rows.npy")]
    loader = dm.train_dataloader()
    samples = loader.dataset.collator.samples
    rows = np.arange(0, 400, 50)
    for row in rows:
        samples.read(int(row))
    for path in shards:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    # One record that comes from the disk shows that the cache is cold.
    samples.read(399)["image"].sum()
    if (cold := psutil.Process().io_counters().read_bytes) == before:
        pytest.skip("this file system keeps its files in memory")
    samples.expect(rows)
    wanted = sum(samples.read(int(row))["image"].copy().nbytes for row in rows)
    assert 0 < psutil.Process().io_counters().read_bytes - cold < 1.5 * wanted
