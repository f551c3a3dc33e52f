"""Cleaning never takes what a running job needs, however the two meet."""

import gc
import threading

from support.caches import Child, assert_samples, cache_dir, cached, noisy, unsplit

from lightning_lazydata.cache import inventory
from lightning_lazydata.cache.store import Store
from lightning_lazydata.files import in_use
from lightning_lazydata.files.atomic import write_json
from lightning_lazydata.index.index import Index
from lightning_lazydata.tools.cache.clean import clean as clean_caches


def clean():
    return clean_caches(cache_dir(), None, 0, dry_run=False)


def test_a_job_that_writes_the_same_index_leaves_the_first_ones_lock(monkeypatch):
    samples = cached(running := unsplit(noisy(8)))

    def not_there_yet(index, path):
        raise FileNotFoundError(path)

    def second_job():
        # As when both had looked before either wrote.
        monkeypatch.setattr(Index, "check_file", not_there_yet)
        unsplit(noisy(8)).prepare_data()

    Child(second_job).result()
    assert clean().in_use
    assert_samples(cached(running), samples)


def test_a_sync_holds_its_store_when_another_job_rewrites_the_manifest(monkeypatch):
    Child(lambda: unsplit(noisy(8)).prepare_data()).result()
    locate, reports = Store.locate, []

    def overtaken(store, digests):
        found = locate(store, digests)
        store.note_cpu("another kind")
        reports.append(clean())
        return found

    monkeypatch.setattr(Store, "locate", overtaken)
    assert_samples(cached(unsplit(noisy(8))), noisy(8).samples)
    assert reports and all(report.in_use and not report.removed for report in reports)


def test_a_job_that_starts_just_before_the_cleaner_locks_is_seen(monkeypatch):
    Child(lambda: unsplit(noisy(8)).prepare_data()).result()
    running = unsplit(noisy(9))

    def late(files):
        monkeypatch.undo()
        cached(running)
        gc.collect()
        return in_use.lock_if_unused(files)

    folder = cache_dir()
    monkeypatch.setattr("lightning_lazydata.tools.cache.clean.lock_if_unused", late)
    assert clean_caches(folder, None, 0, dry_run=False).in_use
    assert_samples(cached(running), noisy(9).samples)


def test_a_job_that_waited_for_the_cleaner_builds_again_and_is_then_spared():
    Child(lambda: unsplit(noisy(8)).prepare_data()).result()
    (store,) = inventory.StoreFiles.all_in(cache_dir())
    job = threading.Thread(target=(running := unsplit(noisy(8))).prepare_data)
    with in_use.lock_if_unused(store.locks()) as free:
        assert free
        job.start()
        job.join(0.2)
        inventory.remove_files(store.files(), store.folders())
    job.join()
    assert clean().in_use
    assert_samples(cached(running), noisy(8).samples)


def test_a_file_is_replaced_only_by_other_content(tmp_path):
    inodes = []
    for value in (1, 1, 2):
        write_json(tmp_path / "note", {"value": value})
        inodes.append((tmp_path / "note").stat().st_ino)
    assert inodes[0] == inodes[1] != inodes[2] and [file.name for file in tmp_path.iterdir()] == ["note"]
