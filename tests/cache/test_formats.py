"""Caches that earlier versions wrote stay readable, by this package and by the lines that the docs give."""

import json
import shutil

import numpy as np
import pytest
from support.caches import (
    BUILT_IN,
    account,
    assert_samples,
    cache_dir,
    cached,
    noisy,
    shard_files,
    snapshot,
    tables,
    unsplit,
)
from support.common import code_blocks, draw_photos, not_on_windows
from write_formats import CASES, FOLDER, SAMPLES, module_of, samples_of

from lightning_lazydata.cache import manifest, store, sync
from lightning_lazydata.shards import format as shards

RECIPES = dict(block.removeprefix("# ").split("\n", 1) for block in code_blocks("docs/formats.md"))


def test_todays_format_has_a_fixture_of_each_storage_and_codec():
    assert {folder.name for folder in (FOLDER / str(manifest.FORMAT)).iterdir()} >= {*BUILT_IN, *CASES}


@pytest.mark.parametrize("folder", sorted(FOLDER.glob("*/*")), ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_a_cache_from_an_earlier_version_is_reused(folder, monkeypatch):
    shutil.copytree(folder, cache_dir())
    assert all(shards.is_intact(file, file.name.partition(".")[0]) for file in shard_files())
    # Other library versions rightly start another store, so they are set to those that wrote this one.
    libraries = json.loads(next(folder.glob("*/manifest.json")).read_text())["recipe"]["libraries"]
    recipe_of = sync.recipe_of
    monkeypatch.setattr(sync, "recipe_of", lambda *parts: recipe_of(*parts) | {"libraries": libraries})
    # So may another zlib make other bytes of the same pixels.
    monkeypatch.setattr(sync, "SPOT_CHECKS", 0)
    before = snapshot()
    dm = module_of(folder.name, cache_dir())
    assert account(dm) == "reusing 3 samples"
    assert_samples(cached(dm), samples_of(folder.name))
    assert snapshot() == before


@pytest.mark.parametrize("case", [case for case in CASES if "codec" not in CASES[case]])
@pytest.mark.parametrize("written", ["now", "earlier"])
def test_the_documented_lines_read_each_format(case, written):
    cache = FOLDER / "1" / case if written == "earlier" else cache_dir()
    if written == "now":
        module_of(case, cache).prepare_data()
    recipe = RECIPES[case.partition("-")[0]]
    assert "lazydata" not in RECIPES["index"] + recipe
    for number, sample in enumerate(SAMPLES):
        names = {"index_file": next(cache.glob("*/indexes/*.index")), "i": number}
        exec(RECIPES["index"], names)
        names["path"] = str(next(file for file in shard_files(cache) if file.name.startswith(names["name"])))
        exec(recipe, names)
        assert names["key"] == f"{number:05d}"
        np.testing.assert_array_equal(np.asarray(names["image"]), sample["image"], strict=True)


def test_the_documented_lines_find_no_shard_for_an_unreadable_sample(tmp_path):
    (draw_photos(tmp_path / "data", {"cat": 3}) / "cat" / "cat_001.jpg").write_bytes(b"")
    unsplit(tmp_path / "data", on_error="skip", batch_size=1).prepare_data()
    with pytest.raises(OSError, match=r"cat/cat_001\.jpg could not be read: .*empty"):
        exec(RECIPES["index"], {"index_file": next(cache_dir().glob("*/indexes/*.index")), "i": 1})


@not_on_windows("webdataset takes a drive letter for a protocol")
def test_webdataset_decodes_png_members_in_rgb_order():
    import webdataset

    module_of("webdataset-png", cache_dir()).prepare_data()
    assert len(tables()) == 3
    read = webdataset.WebDataset([str(file) for file in shard_files()], shardshuffle=False).decode("rgb8")
    found = sorted(({"image": s["image.png"], "mask": s["mask.npy"]} for s in read), key=lambda s: len(s["mask"]))
    assert_samples(found, SAMPLES)


def test_digests_that_start_alike_are_told_apart(monkeypatch):
    monkeypatch.setattr(store, "_leading_number", lambda digests: np.zeros(len(digests), np.uint64))
    source = noisy(9)
    assert_samples(cached(unsplit(source)), source.samples)
