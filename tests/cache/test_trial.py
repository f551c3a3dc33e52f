"""The trial before a build runs in a worker wherever the build may fork."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.caches import Child, Listed, assert_samples, cached, noisy, unsplit

from lightning_lazydata.errors import UnreadableError

_pools = threading.local()


def with_a_thread_pool(sample):
    """Like a video decoder, it starts a thread at its first call, which a forked process would wait for in vain."""
    pool = vars(_pools).setdefault("pool", ThreadPoolExecutor(1))
    return pool.submit(dict, sample).result()


def test_a_library_that_starts_threads_does_not_hang_the_build(monkeypatch):
    monkeypatch.setattr("lightning_lazydata.cache.build.executors._WORTH_WORKERS_S", {"fork": 0})
    dm = unsplit(noisy(16), [with_a_thread_pool], executor=None)
    assert_samples(Child(lambda: cached(dm)).result(), noisy(16).samples)


@pytest.mark.slow
def test_nor_does_one_whose_threads_this_process_has_started(monkeypatch):
    def update():
        cached(unsplit(noisy(4), [with_a_thread_pool]))
        return cached(unsplit(noisy(16), [with_a_thread_pool], executor=2))

    monkeypatch.setattr("lightning_lazydata.cache.build.crashes.STALL_S", 0.3)
    assert_samples(Child(update).result(), noisy(16).samples)


@pytest.mark.slow
def test_a_sample_that_crashes_the_trial_is_named_by_default():
    def crash(sample):
        return os._exit(3) if sample["image"][0, 0, 0] == 2 else sample

    def run():
        source = Listed([{"image": np.full((4, 4, 3), number, np.uint8)} for number in range(4)])
        with pytest.raises(UnreadableError, match=r"00002: it crashed .*exit code 3"):
            unsplit(source, [crash], executor=None).prepare_data()

    Child(run).result()
