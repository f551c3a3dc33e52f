"""The index is small and shared, and nothing outlives a run."""

import multiprocessing
import os
import pickle
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.common import ready
from support.workers import big, running, shared_map_of, wait_until

from lightning_lazydata import Pipeline
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources import Source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Numbers(Source):
    """With every column that an index has of its own."""

    def __init__(self, count):
        self.count = count

    def scan(self):
        rows = np.arange(self.count)
        return Index(
            (f"{row:010d}" for row in rows),
            labels=rows % 3,
            classes="abc",
            splits=("train" if row % 10 else "val" for row in rows),
            groups=rows,
            stamps=rows + 1,
        )

    def read(self, row):
        return {"features": np.array([int(row["key"])], np.float32)}


def numbers(count, **arguments):
    return ready(Numbers(count), pipeline=Pipeline(), executor=0, batch_size=512, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("balance", [None, "classes"])
def test_a_sample_costs_at_most_64_bytes_beyond_its_key(monkeypatch, balance):
    # The order is worked out a block at a time. A small block lets a small dataset show what really grows.
    monkeypatch.setattr("lightning_lazydata.sampling.samplers.BLOCK", 256)
    monkeypatch.setattr("lightning_lazydata.splits.held_out.MOST_KEPT", 256)

    def cost(count):
        numbers(count)
        tracemalloc.start()
        try:
            loader = numbers(count, balance=balance).train_dataloader()
            next(iter(loader))
            arrays = tracemalloc.take_snapshot().filter_traces(
                [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
            )
        finally:
            tracemalloc.stop()
        return loader.dataset.collator.samples.index.path.stat().st_size + sum(trace.size for trace in arrays.traces)

    beyond_the_key = (cost(6000) - cost(1000)) / 5000 - 10
    assert 40 < beyond_the_key <= 64


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler", ["repeated", {"name": "pk", "per_class": 256}, lambda labels, *_: np.argsort(labels)]
)
def test_neither_a_sampler_nor_a_selection_travels_to_a_spawned_worker(sampler):
    dm = numbers(6000, sampler=sampler)
    dm.select(dm.keys("train")[::2])
    loader = dm.train_dataloader()
    features, _ = next(iter(loader))
    assert len(features) == 512 and len(pickle.dumps(loader.dataset.collator)) < 5000


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "count"), [("memmap", 6000), ("none", 30000)])
def test_a_spawned_worker_or_rank_gets_the_index_as_a_path_and_maps_it(storage, count):
    collator = numbers(count, storage=storage).dataset("train").collator
    sent = pickle.dumps(collator)
    index = pickle.loads(sent).samples.index
    assert len(sent) < 5000 and index.keys[count - 1] == f"{count - 1:010d}"
    maps = [line.split()[0].split("-") for line in open("/proc/self/maps") if str(index.path) in line]  # noqa: SIM115
    for array in (index.keys.values, index.keys.offsets, index.hashes, index.class_ids):
        assert any(int(first, 16) <= array.ctypes.data < int(last, 16) for first, last in maps)


def train_for_ever(photos, strategy, report):
    torch.multiprocessing.set_sharing_strategy(strategy)
    batches = iter(ready(photos, num_workers=2, pipeline=big()).train_dataloader())
    report.send([shared_map_of(next(batches)[0]) for _ in range(2)])
    signal.pause()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_no_process_or_shared_memory_outlives_kill_9(photos, strategy):
    ours, theirs = multiprocessing.Pipe()
    run = multiprocessing.get_context("fork").Process(target=train_for_ever, args=(photos, strategy, theirs))
    run.start()
    try:
        assert ours.poll(120)
        buffers, family = ours.recv(), psutil.Process(run.pid).children(recursive=True)
    finally:
        os.kill(run.pid, signal.SIGKILL)
        run.join()
    assert len(family) >= 2 and all(buffers)
    wait_until(lambda: not any(running(process.pid) for process in family))
    wait_until(lambda: not any(Path(name).exists() for name in buffers))
