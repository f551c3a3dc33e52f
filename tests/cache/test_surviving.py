"""Builds that are killed, interrupted or raced, with real processes."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import albumentations as A
import psutil
import pytest
from support.caches import (
    Child,
    Listed,
    Tally,
    account,
    assert_samples,
    cache_dir,
    cached,
    every_storage,
    is_running,
    noisy,
    records,
    shard_files,
    snapshot,
    unsplit,
    wait_until,
)
from support.common import assert_same, draw_photos, noise, ready, save_image

from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.storage import Codec, Memmap

COUNT = 64


class Stall:
    """A step at which each build worker stops, once half of the samples are cached, while a file exists."""

    def __init__(self, folder):
        self.flag = folder / "stall"
        self.flag.touch()

    def __call__(self, sample):
        if self.flag.exists() and records() >= COUNT // 2:
            self.flag.with_name(f"stalled.{os.getpid()}").touch()
            wait_until(lambda: not self.flag.exists())
        return sample

    def wait(self):
        """The id of a process that has stopped here."""
        wait_until(lambda: any(self.flag.parent.glob("stalled.*")))
        return int(next(self.flag.parent.glob("stalled.*")).suffix[1:])


def batches(dm):
    return list(dm.train_dataloader())


def no_drafts():
    return not [path for path in cache_dir().glob("*/work/*") if path.is_dir()]


@pytest.mark.slow
@pytest.mark.parametrize(("blow", "workers"), [("kill", 0), ("kill", 2), ("ctrl-c", 0), ("ctrl-c", 2)])
def test_a_stopped_build_leaves_no_process_and_goes_on_where_it_was(blow, workers, tmp_path):
    source, tally, stall = noisy(COUNT), Tally(tmp_path / "tally"), Stall(tmp_path)
    child = Child(unsplit(source, [stall, tally], executor=workers).prepare_data)
    try:
        stall.wait()
        family = psutil.Process(child.process.pid).children(recursive=True)
        assert len(family) == workers
        if blow == "kill":
            child.process.kill()
            assert child.exit_code() == -signal.SIGKILL
        else:
            os.killpg(child.process.pid, signal.SIGINT)
            assert child.outcome()[1].endswith("KeyboardInterrupt\n")
        wait_until(lambda: not any(map(is_running, family)))
    finally:
        stall.flag.unlink()
    kept, before = records(), snapshot()
    made = {image for process, image in tally.take() if not workers or int(process) != child.process.pid}
    assert COUNT // 2 <= kept < COUNT
    # The trial before the build has also made twelve.
    assert len(made) - kept <= 12 + (COUNT // 8 if workers else 0)
    dm = unsplit(source, [stall, tally])
    assert account(dm).startswith(f"reusing {kept} samples; building {COUNT - kept} sample")
    assert tally.images() <= COUNT - kept + 3
    assert records() == COUNT
    assert (
        snapshot().items() >= {path: state for path, state in before.items() if path.name.endswith("rows.npy")}.items()
    )
    assert no_drafts()
    assert_same(batches(dm), batches(unsplit(source, cache_dir=tmp_path / "clean")))


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["memmap", "files"])
def test_a_kill_before_or_after_any_rename_is_survived(storage, tmp_path):
    source = noisy(2)

    def build_until(moment, cache):
        moments, replace, link = iter(range(1000)), os.replace, os.link

        def pass_moment():
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = lambda *paths: (pass_moment(), replace(*paths), pass_moment())
        os.link = lambda *paths: (pass_moment(), link(*paths), pass_moment())
        unsplit(source, storage=storage, cache_dir=cache).prepare_data()

    for moment in range(100):
        cache = tmp_path / str(moment)
        code = Child(lambda: build_until(moment, cache)).exit_code()  # noqa: B023
        assert_samples(cached(unsplit(source, storage=storage, cache_dir=cache)), source.samples)
        assert records(cache) == 2
        if code == 0:
            break
    # The manifest, the recipe, two shards with their tables, the stamps, the index and its note.
    assert moment == 2 * 9


@pytest.mark.slow
def test_the_workers_of_a_users_executor_do_not_keep_a_dead_builds_lock(tmp_path):
    source, stall = noisy(4 * COUNT), Stall(tmp_path)
    context = multiprocessing.get_context("fork")
    child = Child(lambda: unsplit(source, [stall], executor=ProcessPoolExecutor(1, context)).prepare_data())
    orphan = psutil.Process(stall.wait())
    try:
        orphan.suspend()
        child.process.kill()
        child.exit_code()
        stall.flag.unlink()
        Child(lambda: assert_samples(cached(unsplit(source, [stall])), source.samples)).result()
    finally:
        orphan.kill()


def test_a_sync_that_is_left_unfinished_builds_nothing_and_blocks_nobody():
    source, cache = noisy(4), Cache(cache_dir(), Memmap(), Codec(), BuildExecutor(0, None), skip_unreadable=False)
    with cache.sync(source, Stage((), "fixed"), source.scan()) as abandoned:
        assert_samples(list(abandoned.tried.values()), source.samples)
    assert records() == 0
    assert no_drafts()
    Child(unsplit(source).prepare_data).result()
    with cache.sync(source, Stage((), "fixed"), source.scan()) as sync:
        assert sync.tried is None
        samples = sync.finish()
    assert_samples([samples.read(row) for row in range(4)], source.samples)


def test_a_users_executor_builds_the_same_cache():
    source = noisy(20)
    with ThreadPoolExecutor(3) as threads:
        assert_samples(cached(unsplit(source, [lambda sample: sample], executor=threads)), source.samples)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["memmap", "lmdb"])
def test_four_processes_on_a_cold_cache_all_succeed_and_one_builds(storage, photos, tmp_path):
    tally, barrier = Tally(tmp_path / "tally"), multiprocessing.get_context("fork").Barrier(4)

    def run():
        dm = unsplit(photos, [A.Resize(8, 8), tally], storage=storage)
        barrier.wait()
        return account(dm), cached(dm)

    results = [child.result() for child in [Child(run) for _ in range(4)]]
    assert sorted(line.partition(",")[0] for line, _ in results) == ["building 60 samples"] + ["reusing 60 samples"] * 3
    assert records() == 60
    calls = [process for process, _ in tally.take()]
    assert sum(calls.count(process) > 6 for process in set(calls)) == 1
    for _, samples in results:
        assert_samples(samples, cached(unsplit(photos, [A.Resize(8, 8)], storage="none")))


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["memmap", "files"])
def test_builds_of_overlapping_data_race_in_one_store(storage):
    samples, barrier = noisy(16).samples, multiprocessing.get_context("fork").Barrier(4)

    def run(count):
        barrier.wait()
        assert_samples(cached(unsplit(Listed(samples[:count]), storage=storage)), samples[:count])

    for child in [Child(lambda count=count: run(count)) for count in range(13, 17)]:
        child.result()


@every_storage
def test_a_rebuild_never_disturbs_a_run_that_is_reading(storage, tmp_path):
    root = draw_photos(tmp_path / "photos", {"cat": 6, "dog": 6})
    expected = batches(ready(root, storage="none", batch_size=2))
    reading = iter(ready(root, storage=storage, batch_size=2).train_dataloader())
    first = next(reading)
    for number, file in enumerate(root.rglob("*.jpg")):
        save_image(file, noise(number))
    before = len(shard_files())
    Child(lambda: ready(root, storage=storage) and None).result()
    assert len(shard_files()) > before
    assert_same([first, *reading], expected)
