"""What Windows refuses. These run everywhere, but it takes `make windows` for most of them to bite."""

import os
import types
from concurrent.futures import ProcessPoolExecutor

import fsspec
import pytest
from support.caches import assert_samples, cached, every_storage, noisy, shard_files, unsplit
from support.common import module
from support.exports import assert_equal, from_export, quietly

from lightning_lazydata import system
from lightning_lazydata.cache.build import executors
from lightning_lazydata.files import atomic, in_use


@pytest.mark.slow
@every_storage
def test_a_first_build_works(storage):
    source = noisy(9)
    assert_samples(cached(unsplit(source, storage=storage)), source.samples)


@pytest.mark.slow
def test_shards_that_rot_are_replaced():
    source = noisy(9)
    unsplit(source).prepare_data()
    for file in shard_files():
        file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert_samples(cached(unsplit(source)), source.samples)


def test_a_manifest_is_rewritten_while_it_is_in_use(tmp_path):
    atomic.write_json(path := tmp_path / "manifest.json", {"cpu": "one"})
    in_use.mark_in_use(path, user := noisy(1))
    atomic.write_json(path, {"cpu": None})
    assert atomic.read_json(path) == {"cpu": None} and os.listdir(tmp_path) == [path.name]
    del user


@pytest.mark.slow
def test_eviction_passes_over_a_shard_that_is_still_mapped(photos, tmp_path):
    (dm := module(photos)).export(url := f"memory://{tmp_path.name}")
    largest = max(map(len, (file.getvalue() for file in fsspec.filesystem("memory").store.values())))
    small = from_export(url, {"cache_gb": 1.1 * largest / 1e9}).module_state.prepared().samples
    with quietly():
        held = [small.read(row) for row in range(60)]
    assert_equal([sample["image"].tobytes() for sample in held], [sample["image"].tobytes() for sample in cached(dm)])


@pytest.mark.slow
def test_a_pool_and_a_loader_have_at_most_61_workers(photos, monkeypatch):
    asked = []
    monkeypatch.setattr(system, "sys", types.SimpleNamespace(platform="win32", modules={}))
    monkeypatch.setattr(
        executors, "ProcessPoolExecutor", lambda count, *rest: asked.append(count) or ProcessPoolExecutor(1, *rest)
    )
    loader = module(photos, executor=64, num_workers=64).train_dataloader()
    assert max(asked) == loader.num_workers == 61
