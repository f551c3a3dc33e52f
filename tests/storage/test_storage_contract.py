"""What every storage must do, a user's own included."""

import gc
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from storages_under import check_loaders
from support.caches import (
    STORAGES,
    Child,
    Listed,
    Npz,
    account,
    assert_samples,
    cache_dir,
    cached,
    every_storage,
    forking,
    noisy,
    shard_files,
    tables,
    unsplit,
    with_masks,
)
from support.common import noise
from support.programs import run_python

from lightning_lazydata.cache.build import shards
from lightning_lazydata.errors import CacheError, ConfigError
from lightning_lazydata.shards import reader
from lightning_lazydata.storage import Memmap


@pytest.fixture
def few_shards(monkeypatch):
    monkeypatch.setattr(shards, "TASKS_A_WORKER", 2)


@pytest.mark.slow
@every_storage
def test_forked_workers_of_two_modules_read_what_the_parent_has_open(photos, storage, few_shards):
    check_loaders(photos, storage, forking().get_start_method())


@pytest.mark.integration
def test_every_storage_works_under_forkserver_and_spawn(photos):
    script = Path(__file__).with_name("storages_under.py")
    done = run_python(script, photos)
    assert done.returncode == 0, done.stderr[-3000:]


@every_storage
def test_any_dtype_shape_and_memory_order_comes_back(storage, few_shards):
    rng = np.random.default_rng(0)
    samples = [
        {
            "image": noise(n, 5 + n, 7)[:, ::-1].astype(np.uint16 if n % 4 == 3 else np.uint8),
            "Depth": np.asfortranarray(rng.normal(size=(3, n + 1))),
            "flags": rng.random(n) < 0.5,
            "scalar": np.array(n, np.int16),
            "data": np.full(3, n, np.float16),
            "never": np.zeros((0, 4), np.float32),
        }
        for n in range(8)
    ]
    dm = unsplit(Listed(samples), storage=storage, batch_size=1)
    assert_samples(cached(dm), samples)


@every_storage
def test_samples_with_nothing_to_cache_are_served(storage):
    assert cached(unsplit(Listed([{}, {}]), storage=storage)) == [{}, {}]


@every_storage
@pytest.mark.parametrize("codec", ["raw", "png", "jpeg", "float16"])
def test_each_codec_holds_the_image_and_leaves_the_mask_exact(storage, codec, few_shards):
    rows, columns = np.mgrid[:24, :32]
    samples = [
        {"image": np.dstack([rows * 4, columns * 4 + n, rows + 200]).astype(np.uint8), "mask": noise(n, 24, 32)[..., 0]}
        for n in range(4)
    ]
    if codec == "float16":
        samples = [sample | {"image": sample["image"] / np.float32(255)} for sample in samples]
    found = cached(unsplit(Listed(samples), storage=storage, codec=codec))
    for back, sample in zip(found, samples, strict=True):
        np.testing.assert_array_equal(back["mask"], sample["mask"], strict=True)
        assert (back["image"].dtype, back["image"].shape) == (sample["image"].dtype, sample["image"].shape)
        error = np.abs(back["image"].astype(float) - sample["image"]).max()
        assert error == 0 if codec in ("raw", "png") else 0 < error < {"jpeg": 12, "float16": 5e-4}[codec]
    assert_samples(found, cached(unsplit(Listed(samples), codec=codec)))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_is_exact_at_each_depth(channels, dtype):
    samples = [{"image": noise(0, 6, 5, channels).astype(dtype) * (np.iinfo(dtype).max // 255)}]
    assert_samples(cached(unsplit(Listed(samples), codec="png")), samples)


def test_jpeg_quality_sets_the_size(tmp_path):
    def size(quality):
        cached(unsplit(noisy(2, 64), codec={"name": "jpeg", "quality": quality}, cache_dir=tmp_path / str(quality)))
        return sum(file.stat().st_size for file in shard_files(tmp_path / str(quality)))

    assert size(30) < size(95) / 2


@pytest.mark.parametrize(
    ("image", "arguments", "message"),
    [
        (np.zeros((4, 4, 4), np.uint8), {"codec": "jpeg"}, "data.codec=jpeg cannot hold a uint8 image of shape"),
        (np.zeros((4, 4, 3), np.float32), {"codec": "png"}, "data.codec=png cannot hold a float32 image"),
        (np.full((4, 4, 3), 1e6, np.float32), {"codec": "float16"}, "past 65,504"),
        (noise(0), {"codec": "jpeg", "storage": "none"}, "needs a storage"),
        (noise(0), {"storage": "hdf"}, "Did you mean 'hdf5'"),
        (noise(0), {"storage": {"name": "hdf5", "compression": "zip"}}, "data.storage.compression"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(image, arguments, message):
    with pytest.raises(ConfigError, match=message):
        cached(unsplit(Listed([{"image": image}]), **arguments))


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_hdf5_compresses_in_chunks_smaller_than_a_record(compression, few_shards):
    samples = [{"image": np.full((128, 128, 3), n, np.uint8)} for n in range(8)]
    cached(unsplit(Listed(samples), storage={"name": "hdf5", "compression": compression}))
    with h5py.File(shard_files()[0], locking=False) as file:
        data = file["image/data"]
        assert data.compression == compression
        assert data.chunks[0] <= samples[0]["image"].size / 4
        assert data.id.get_storage_size() < data.size / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["memmap", "hdf5-lzf", "files"])
def test_open_files_stay_bounded_with_more_shards_than_descriptors(name, monkeypatch):
    """Each way of reading: by a map, through a handle, and with none."""
    resource = pytest.importorskip("resource")
    count = 2000 if name == "memmap" else 600
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    monkeypatch.setattr(reader, "MOST_MAPPED", 500)
    source = noisy(count, 2)

    def read_all():
        before = psutil.Process().num_fds()
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
        dm = unsplit(source, storage=STORAGES[name])
        dm.prepare_data()
        samples = dm.module_state.prepared().samples
        for row in range(count):
            assert np.array_equal(samples.read(row)["image"], source.samples[row]["image"])
        return psutil.Process().num_fds() - before, Path("/proc/self/maps").read_text().count(f"{cache_dir()}/")

    # The files of earlier tests' modules would count against the limit.
    gc.collect()
    descriptors, maps = Child(read_all).result()
    assert len(tables()) == count
    assert descriptors <= 256 + 8
    assert maps <= 2 * 500 + 16


def test_a_storage_that_changes_arrays_is_refused_before_the_build():
    class OffByOne(Memmap):
        def write(self, path, records):
            return {field: np.subtract(starts, 1) for field, starts in super().write(path, records).items()}

    with pytest.raises(CacheError, match="OffByOne does not give back the arrays"):
        unsplit(noisy(4), storage=OffByOne()).prepare_data()
    assert not tables()


def test_a_fault_in_a_users_storage_is_not_blamed_on_the_disk():
    class Faulty(Npz):
        def write(self, path, records):
            return records["image"]

    with pytest.raises(CacheError, match=r"Faulty\.write failed with TypeError"):
        unsplit(noisy(4), storage=Faulty()).prepare_data()


def test_a_users_storage_is_named_by_target_and_its_attributes_count():
    source = Listed(with_masks(3))
    account(unsplit(source, storage={"_target_": "support.caches.Npz"}))
    assert account(unsplit(source, storage=Npz())) == "reusing 3 samples"
    tuned = Npz()
    tuned.level = 2
    assert "new cache (storage.level added" in account(unsplit(source, storage=tuned))
