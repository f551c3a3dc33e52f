"""local_cache_dir: shards are copied in the background, once and checked, and no batch changes."""

import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import albumentations as A
import pytest
from support.caches import Child, shard_files
from support.common import assert_same, epoch, module, ready
from support.exports import from_export

from lightning_lazydata import LazyDataWarning, Pipeline
from lightning_lazydata.shards import copying, staging


def finish_staging():
    for thread in threading.enumerate():
        if thread.name == "lazydata-staging":
            thread.join()


def first_epoch(loader):
    loader.set_epoch(0)
    return list(loader)


def staged(folder):
    return sorted(folder.glob("*/*.rows.npy"))


@pytest.fixture
def copies(monkeypatch):
    """The files that staging has copied. It waits until `copies.may_start` is set."""

    class Copies(list):
        may_start = threading.Event()

    made, copy = Copies(), staging._copy  # noqa: SLF001

    def slow(original, target):
        assert made.may_start.wait(60)
        made.append(original)
        copy(original, target)

    monkeypatch.setattr(staging, "_copy", slow)
    yield made
    made.may_start.set()
    finish_staging()


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "workers"), [("memmap", 0), ("memmap", 1), ("files", 0), ("lmdb", 0)])
def test_training_starts_at_once_and_moves_to_the_copies(photos, tmp_path, copies, storage, workers):
    expected, local = epoch(photos, storage=storage), tmp_path / "local"
    loader = ready(photos, storage=storage, num_workers=workers, local_cache_dir=local).train_dataloader()
    assert_same(first_epoch(loader), expected)
    assert not staged(local)
    copies.may_start.set()
    finish_staging()
    # Even what is mapped already now gives other bytes.
    for file in (file for file in (tmp_path / "cache").glob("*/shards/**/*") if file.is_file()):
        if not file.name.endswith(".rows.npy"):
            with open(file, "r+b") as opened:
                opened.write(bytes(file.stat().st_size))
    assert_same(first_epoch(loader), expected)


def test_an_export_on_a_mounted_disk_is_staged(photos, tmp_path):
    module(photos).export(tmp_path / "export")
    expected = list(from_export(tmp_path / "export").train_dataloader())
    loader = from_export(tmp_path / "export", local_cache_dir=tmp_path / "local").train_dataloader()
    finish_staging()
    shutil.rmtree(tmp_path / "export")
    assert_same(list(loader), expected)


def test_ranks_and_later_runs_copy_each_shard_once(photos, tmp_path, copies):
    for _ in range(3):
        ready(photos, local_cache_dir=tmp_path / "local").train_dataloader()
    copies.may_start.set()
    finish_staging()
    assert len(copies) == len(set(copies)) == 2 * len(shard_files()) == 2 * len(staged(tmp_path / "local"))


def test_a_copy_that_fails_its_checksum_is_never_read(photos, tmp_path, monkeypatch, caplog):
    expected = epoch(photos)
    monkeypatch.setattr(shutil, "copyfile", lambda old, new: Path(new).write_bytes(old.read_bytes()[:-1] + b"?"))
    loader = ready(photos, local_cache_dir=tmp_path / "local").train_dataloader()
    finish_staging()
    assert_same(list(loader), expected)
    assert not staged(tmp_path / "local") and "fails its checksum" in caplog.text


def test_staging_stops_within_the_free_space(photos, tmp_path, monkeypatch, caplog):
    expected, local = epoch(photos), tmp_path / "local"
    room = staging.RESERVE_BYTES + sum(file.stat().st_size for file in shard_files()) // 2
    monkeypatch.setattr(copying, "THREADS", 1)
    monkeypatch.setattr(staging, "free_disk", lambda folder: room - sum(f.stat().st_size for f in folder.iterdir()))
    loader = ready(photos, local_cache_dir=local).train_dataloader()
    finish_staging()
    assert_same(list(loader), expected)
    used = sum(file.stat().st_size for file in local.rglob("*.npy") if ".rows" not in file.name)
    assert 0 < used <= room - staging.RESERVE_BYTES and "did not fit" in caplog.text


def test_copies_that_are_cut_short_are_passed_over_and_made_again(photos, tmp_path):
    expected, local = epoch(photos), tmp_path / "local"
    loader = ready(photos, local_cache_dir=local).train_dataloader()
    finish_staging()
    (data := next(local.glob(f"*/{shard_files()[0].name}"))).write_bytes(b"")
    data.with_name(f"{data.name}.partial").touch()
    assert_same(list(loader), expected)
    ready(photos, local_cache_dir=local).train_dataloader()
    finish_staging()
    assert data.read_bytes() == shard_files()[0].read_bytes() and not list(local.glob("*/*.partial"))


@pytest.mark.parametrize("suffix", [".npy", ".rows.npy"])
def test_a_later_run_reads_no_copy_that_was_written_over(photos, tmp_path, copies, suffix):
    expected, local = epoch(photos), tmp_path / "local"
    copies.may_start.set()
    ready(photos, local_cache_dir=local).train_dataloader()
    finish_staging()
    damaged = [next(local.glob(f"*/{file.stem}{suffix}")) for file in shard_files()]
    sound = [file.read_bytes() for file in damaged]
    for file in damaged:
        file.write_bytes(bytes(file.stat().st_size))
    copies.may_start.clear()
    loader = ready(photos, local_cache_dir=local).train_dataloader()
    assert_same(first_epoch(loader), expected)
    copies.may_start.set()
    finish_staging()
    assert [file.read_bytes() for file in damaged] == sound
    shutil.rmtree(tmp_path / "cache")
    assert_same(first_epoch(loader), expected)


@pytest.mark.slow
def test_a_rank_goes_on_where_another_was_killed(photos, tmp_path, copies):
    expected, local = epoch(photos), tmp_path / "local"

    def killed():
        def copy(original, target):
            if staged(local):
                target.write_bytes(b"half")
                os.kill(os.getpid(), signal.SIGKILL)
            shutil.copyfile(original, target)

        staging._copy, copying.THREADS = copy, 1  # noqa: SLF001
        ready(photos, local_cache_dir=local).train_dataloader()
        finish_staging()

    assert Child(killed).exit_code() == -signal.SIGKILL
    copies.may_start.set()
    loader = ready(photos, local_cache_dir=local).train_dataloader()
    finish_staging()
    assert len(copies) == 2 * (len(shard_files()) - 1) > 0 and not list(local.glob("*/*.partial"))
    shutil.rmtree(tmp_path / "cache")
    assert_same(list(loader), expected)


def test_a_disk_that_fills_up_keeps_no_part_of_a_copy(photos, tmp_path, monkeypatch, caplog):
    def full(original, target):
        target.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected, local = epoch(photos), tmp_path / "local"
    monkeypatch.setattr(shutil, "copyfile", full)
    loader = ready(photos, local_cache_dir=local).train_dataloader()
    finish_staging()
    assert_same(list(loader), expected)
    assert not list(local.rglob("*.npy")) and caplog.text.count("No space left") == 1


def test_offline_copies_are_staged_first(photos, tmp_path, copies):
    pipeline = Pipeline(fixed=[A.Resize(16, 16)], offline=[A.RandomCrop(8, 8)], copies=2)
    copies.may_start.set()
    (dm := ready(photos, pipeline=pipeline, local_cache_dir=tmp_path / "local")).train_dataloader()
    finish_staging()
    prepared = dm.module_state.prepared()
    stores = [samples.reader.locator.files() for samples in (prepared.copies, prepared.whole)]
    assert [file.parent for file in copies] == [file.parent for store in stores for shard in store for file in shard]


def test_a_folder_that_cannot_be_made_stops_nothing(photos, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert_same(epoch(photos, local_cache_dir=tmp_path / "file" / "local"), epoch(photos))
    finish_staging()
    assert "training goes on without it" in caplog.text


def test_data_without_shards_gets_a_warning(photos, tmp_path):
    with pytest.warns(LazyDataWarning, match="local_cache_dir is not used"):
        module(photos, storage="none", local_cache_dir=tmp_path).train_dataloader()
