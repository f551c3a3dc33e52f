"""A build reads ahead where the source allows threads, in order and in bounded memory."""

import threading

import numpy as np
import pytest
from support.caches import Listed, unsplit, wait_until

from lightning_lazydata.cache.build import read_ahead
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.storage import Codec


class Noted(Listed):
    """Samples of 1,000 bytes that hold their numbers. Every seventh cannot be read."""

    def __init__(self, count, thread_safe):
        super().__init__([{"features": np.full(125, number)} for number in range(count)])
        self.thread_safe, self.threads = thread_safe, []

    def read(self, row):
        self.threads.append(threading.get_ident())
        if int(row["key"]) % 7 == 6:
            raise OSError("gone")
        return super().read(row)

    def ahead(self):
        return read_ahead.read_ahead(Preprocessor(self, Stage((), "fixed"), Codec()), self.scan(), {})


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 200])
def test_each_sample_comes_once_in_order_or_its_error_does(count, thread_safe):
    source = Noted(count, thread_safe)
    found = [None if isinstance(read, UnreadableError) else read["features"][0] for read in source.ahead()]
    assert found == [None if number % 7 == 6 else number for number in range(count)]
    assert [thread != threading.get_ident() for thread in source.threads] == [thread_safe] * count


def test_large_samples_are_read_only_a_few_ahead_and_closing_ends_the_thread(monkeypatch):
    monkeypatch.setattr(read_ahead, "CHUNK_BYTES", 3000)
    source, threads = Noted(200, True), set(threading.enumerate())
    read = source.ahead()
    for _ in range(50):
        next(read)
    wait_until(lambda: len(source.threads) > 50)
    read.close()
    assert len(source.threads) <= 50 + 2 * 4
    assert set(threading.enumerate()) <= threads


class Searching(Listed):
    def read(self, row):
        return next(dict(sample) for sample in self.samples if sample["features"][0] == int(row["key"]))


@pytest.mark.parametrize("way", ["cached", "thread_safe", "live", "in_place"])
def test_a_source_that_raises_stop_iteration_ends_no_build_or_epoch_early(way):
    source = Searching([{"features": np.full(2, -1 if number == 21 else number)} for number in range(160)])
    source.thread_safe, source.in_place = way == "thread_safe", way == "in_place"
    dm = unsplit(source, shuffle=False, batch_size=4, **({"storage": "none"} if way == "live" else {}))
    with pytest.raises(UnreadableError, match=r"00021.*StopIteration"):
        list(dm.dataloader("train"))
