"""Full disks, damaged shards, caches that cannot be written, and images that cannot be read."""

import fcntl
import gc
import os
import pickle
import re
import resource
import shutil
import stat
import struct
import tempfile
import zlib
from pathlib import Path

import albumentations as A
import pytest
from support.annotated import logged
from support.caches import (
    BUILT_IN,
    Child,
    Tally,
    account,
    assert_samples,
    cache_dir,
    cached,
    every_storage,
    noisy,
    records,
    shard_files,
    snapshot,
    tables,
    unsplit,
)
from support.common import draw_photos, noise, save_image

from lightning_lazydata import LazyDataWarning, system
from lightning_lazydata.errors import CacheError, UnreadableError
from lightning_lazydata.shards import format as shards
from lightning_lazydata.sources.decoding import formats

NOBODY = 65534


def file_of(shard):
    return next(shard.iterdir()) if shard.is_dir() else shard


def limit_files_to(size):
    """The kernel then refuses longer writes, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.parametrize("storage", BUILT_IN)
def test_a_disk_that_fills_up_keeps_the_finished_shards(storage, tmp_path):
    source, armed = noisy(16, 64), tmp_path / "armed"
    armed.touch()

    def fill(sample):
        if armed.exists() and records() >= 8:
            limit_files_to(10_000)
        return sample

    failure = Child(unsplit(source, [fill], storage=storage).prepare_data).outcome()[1]
    assert re.search(r"CacheError: The cache cannot be written in .* free: .* Finished shards are kept", failure, re.S)
    armed.unlink()
    dm = unsplit(source, [fill], storage=storage)
    assert account(dm).startswith("reusing 8 samples; building 8")
    assert_samples(cached(dm), source.samples)


@pytest.mark.slow
def test_a_write_that_fails_in_a_worker_is_a_cache_error():
    source = noisy(8, 8)
    source.samples.extend({"image": noise(n, 8, 8)} for n in range(8, 40))
    source.samples[-2] = {"image": noise(0, 512, 512)}

    def run():
        limit_files_to(200_000)
        unsplit(source, executor=2).prepare_data()

    assert "CacheError: The cache cannot be written" in Child(run).outcome()[1]
    assert 0 < records() < 40
    assert_samples(cached(unsplit(source)), source.samples)


def test_a_build_that_cannot_fit_is_refused_before_it_starts(photos, monkeypatch):
    usage = shutil.disk_usage(photos)._replace(free=10_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    message = rf"needs about 11\.8 MB, but {cache_dir()}.* has 10 MB free.* With data\.codec=jpeg it would take about"
    with pytest.raises(CacheError, match=message):
        unsplit(photos, [A.Resize(256, 256)]).prepare_data()
    assert not tables()


def test_a_cache_larger_than_ram_is_announced_with_its_size_as_jpeg(photos, monkeypatch):
    monkeypatch.setattr(system, "usable_memory", lambda: 1_000_000)
    with pytest.warns(LazyDataWarning, match=r"about 2\.95 MB, more than the 1 MB of RAM") as caught:
        unsplit(photos, [A.Resize(128, 128)]).prepare_data()
    promised = float(re.search(r"codec=jpeg it would take about ([\d.]+) kB", str(caught[0].message))[1])
    unsplit(photos, [A.Resize(128, 128)], codec="jpeg", cache_dir=(other := cache_dir() / "jpeg")).prepare_data()
    assert sum(file.stat().st_size for file in shard_files(other)) / 1000 == pytest.approx(promised, rel=0.1)


@every_storage
def test_the_announced_size_and_place_are_right(storage, monkeypatch):
    monkeypatch.setattr("lightning_lazydata.cache.build.shards.TASKS_A_WORKER", 1)
    source = noisy(200, 20)
    size, folder = re.fullmatch(r".* about ([\d.]+) kB in (.*)", account(unsplit(source, storage=storage))).groups()
    files = [path for path in Path(folder, "shards").rglob("*") if path.is_file()]
    taken = sum(-(-path.stat().st_size // 4096) * 4096 for path in files)
    assert taken / 1000 == pytest.approx(float(size), rel=0.25)


@every_storage
def test_missing_and_truncated_shards_are_found_at_open_and_rebuilt(storage):
    source = noisy(8)
    account(unsplit(source, storage=storage))
    gone, cut, emptied, *_ = shard_files()
    shards.remove(gone)
    os.truncate(file_of(cut), file_of(cut).stat().st_size - 1)
    os.truncate(file_of(emptied), 0)
    os.truncate(tables()[3], 100)
    line = account(dm := unsplit(source, storage=storage))
    assert line.startswith("reusing 4 samples; rebuilding: 4 shards missing or truncated; 4 samples")
    assert_samples(cached(dm), source.samples)
    assert account(unsplit(source, storage=storage)) == "reusing 8 samples"


@every_storage
def test_a_shard_truncated_after_prepare_data_is_an_error_and_no_sigbus(storage):
    def run():
        (dm := unsplit(noisy(4, 64), storage=storage)).prepare_data()
        # As a spawned worker gets them, with no shard mapped yet.
        samples = pickle.loads(pickle.dumps(dm.module_state.prepared().samples))
        for shard in shard_files():
            os.truncate(file_of(shard), 200)
        with pytest.raises(CacheError, match="removed or damaged while in use"):
            samples.read(0)["image"].sum()

    Child(run).result()


@pytest.mark.parametrize("codec", ["raw", "png"])
def test_shards_that_rot_fail_their_checksums_and_are_rebuilt(codec):
    source = noisy(6)
    account(unsplit(source, codec=codec))
    # More than half, so that any three samples meet one.
    for shard in shard_files()[:4]:
        content = bytearray(shard.read_bytes())
        content[200] ^= 0xFF
        shard.write_bytes(content)
    dm = unsplit(source, codec=codec)
    assert "rebuilding: 4 shards failed the checksum; 4 samples" in account(dm)
    assert_samples(cached(dm), source.samples)


@pytest.mark.parametrize("pattern", ["*/manifest.json", "*/indexes/*", "sources/*"])
@pytest.mark.parametrize("size", [0, 150])
def test_damaged_bookkeeping_costs_no_pixels(pattern, size):
    source = noisy(4)
    Child(unsplit(source).prepare_data).result()
    for file in (files := list(cache_dir().glob(pattern))):
        os.truncate(file, size)
    assert files
    dm = unsplit(source)
    assert account(dm) == "reusing 4 samples"
    assert_samples(cached(dm), source.samples)


@pytest.fixture
def public_folder():
    """Unlike pytest's own folders, it is open to the user that root's child becomes."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.mark.slow
@every_storage
def test_a_finished_cache_works_read_only(storage, public_folder):
    root, cache = draw_photos(public_folder / "photos", {"cat": 4}), public_folder / "cache"
    (root / "cat/empty.jpg").touch()
    (root / "cat/dangling.jpg").symlink_to("nowhere")

    def make(source=root, size=8):
        return unsplit(source, [A.Resize(size, size)], storage=storage, cache_dir=cache, on_error="skip", num_workers=1)

    expected = [images.tolist() for images, _ in make().train_dataloader()]
    copy = shutil.copytree(root, public_folder / "copy", symlinks=True)
    (copy / "cat/cat_003.jpg").rename(copy / "cat/renamed.jpg")
    for path in public_folder.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o555)

    def run():
        if os.geteuid() == 0:
            os.setgid(NOBODY), os.setuid(NOBODY)
        with pytest.raises(PermissionError):
            (cache / "probe").touch()
        dm = make()
        assert account(dm) == "reusing 4 samples"
        assert [images.tolist() for images, _ in dm.train_dataloader()] == expected
        assert sum(len(images) for images, _ in make(copy).train_dataloader()) == 4
        with pytest.raises(CacheError, match=r"cannot be written in .* set data\.cache_dir"):
            make(size=9).prepare_data()

    Child(run).result()


@every_storage
@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_new_files_follow_the_umask(storage, umask):
    before = os.umask(umask)
    try:
        unsplit(noisy(2), storage=storage).prepare_data()
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in [cache_dir(), *cache_dir().rglob("*")]}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}


@pytest.mark.slow
def test_an_index_tells_when_it_was_last_used_and_whether_it_is_in_use():
    def is_in_use():
        with open(index) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    Child(unsplit(noisy(2)).prepare_data).result()
    (index,) = cache_dir().glob("*/indexes/*")
    assert not is_in_use()
    os.utime(index, (1e9, 1e9))
    (dm := unsplit(noisy(2))).prepare_data()
    assert is_in_use()
    assert index.stat().st_mtime > 1e9
    del dm
    gc.collect()
    assert not is_in_use()


def huge_png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", 30000, 30000, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_unreadable_images_are_listed_after_the_rest_is_built(workers, tmp_path):
    root, tally = draw_photos(tmp_path / "photos", {"cat": 10}), Tally(tmp_path / "tally")
    (root / "cat/a_empty.jpg").touch()
    (root / "cat/b_cut.jpg").write_bytes((root / "cat/cat_000.jpg").read_bytes()[:900])
    (root / "cat/c_page.jpg").write_text("<!DOCTYPE html><html>404</html>")
    (root / "cat/d_huge.png").write_bytes(huge_png())
    (root / "cat/e_link.jpg").symlink_to("nowhere")

    def make(**arguments):
        return unsplit(root, [A.Resize(8, 8), tally], executor=workers, **arguments)

    with pytest.raises(UnreadableError, match=r"(?s)^5 samples .*on_error=skip") as first:
        make().prepare_data()
    for reason in ("a_empty.*empty", "b_cut.*truncated", "c_page.*DOCTYPE", "d_huge.*500,000,000", "e_link.*No such"):
        assert re.search(reason, str(first.value))
    assert records() == 10
    before, _ = snapshot(), tally.take()
    with pytest.raises(UnreadableError) as second:
        make().prepare_data()
    assert str(second.value) == str(first.value)
    assert tally.images() <= 3
    with logged(r"b_cut\.jpg"):
        dm = make(on_error="skip")
        assert account(dm) == "reusing 10 samples"
    assert snapshot() == before
    assert (len(dm.skipped), len(dm.keys("train"))) == (5, 10)
    save_image(root / "cat/b_cut.jpg", noise(1))
    with logged("leaving out"):
        assert "1 changed" in account(make(on_error="skip"))


def test_an_image_that_was_unreadable_is_tried_again(tmp_path, monkeypatch):
    root = draw_photos(tmp_path / "photos", {"cat": 3})
    save_image(root / "cat/large.jpg", noise(0, 100, 100))
    with monkeypatch.context() as patch, pytest.raises(UnreadableError, match=r"large\.jpg"):
        patch.setattr(formats, "MAX_PIXELS", 5000)
        unsplit(root, [A.Resize(8, 8)]).prepare_data()
    assert "cat/large.jpg can now be read; 1 sample" in account(unsplit(root, [A.Resize(8, 8)]))


def test_a_folder_of_nothing_but_unreadable_files_lists_them(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/empty.jpg").touch()
    for _ in range(2):
        with pytest.raises(UnreadableError, match=r"empty\.jpg: the file is empty"):
            unsplit(tmp_path / "photos").prepare_data()
