"""rescan=False starts from the last listing of the same source and recipe, and from nothing else."""

import shutil

import pandas as pd
import pytest
from support.annotated import write_table
from support.caches import shard_files, tables
from support.common import assert_same, draw_photos, epoch, module, not_on_windows, ready

from lightning_lazydata.samples import cache as cache_module
from lightning_lazydata.sources.folders.image_folder import ImageFolder


@pytest.fixture
def root(tmp_path):
    return draw_photos(tmp_path / "data", {"cat": 6, "dog": 6})


@pytest.mark.parametrize("storage", ["memmap", "none"])
def test_frozen_data_is_not_listed_and_one_line_says_so(root, monkeypatch, caplog, storage):
    monkeypatch.setattr(cache_module, "_WORTH_SHARING_BYTES", 0)
    expected = epoch(root, storage=storage)
    monkeypatch.setattr("os.scandir", lambda *_: pytest.fail("the source was listed"))
    caplog.clear()
    dm = module(ImageFolder(root), storage=storage, rescan=False)
    assert dm.classes == ["cat", "dog"]
    dm.prepare_data()
    assert_same(list(dm.train_dataloader()), expected)
    assert [line for line in caplog.messages if "rescan" in line] == [
        f"reusing 12 samples without looking at {root}, since data.rescan is false"
    ]


def test_changes_are_taken_up_only_by_a_run_that_lists(root):
    assert len(ready(root, rescan=False).keys()) == 12
    draw_photos(root, {"fox": 3}, seed=1)
    assert [len(ready(root, rescan=rescan).keys()) for rescan in (False, True, False)] == [12, 15, 15]


@pytest.mark.parametrize(
    ("source", "arguments"),
    [({"classes": ["dog", "cat"]}, {}), ({}, {"pipeline": {"size": 20}}), ({}, {"split": {"seed": 5}})],
    ids=["classes", "fixed", "split"],
)
def test_other_options_do_not_get_the_old_result(root, tmp_path, source, arguments):
    ready(root)
    source = {"name": "image_folder", "root": root, **source}
    assert_same(epoch(source, rescan=False, **arguments), epoch(source, cache_dir=tmp_path / "new", **arguments))


def test_the_same_folders_under_other_splits_are_listed(root, tmp_path):
    other = draw_photos(tmp_path / "other", {"cat": 2, "dog": 2}, seed=2)
    ready({"train": root, "val": other})
    assert len(ready({"train": root, "test": other}, rescan=False).keys("test")) == 4


def test_a_table_in_memory_is_always_listed(tmp_path):
    source = write_table(tmp_path, 12)
    frame = pd.read_csv(source["root"], dtype={"id": str})
    source |= {"image": f"{tmp_path}/{source['image']}"}
    sizes = [len(ready(source | {"root": rows}, rescan=False).keys()) for rows in (frame, frame[:9])]
    assert sizes == [12, 9]


@pytest.mark.parametrize("lost", ["shard", "everything"])
@not_on_windows("it changes files that this process has mapped")
def test_a_cache_that_has_lost_files_is_mended(root, tmp_path, lost):
    expected = epoch(root)
    shard_files()[0].unlink() if lost == "shard" else shutil.rmtree(tmp_path / "cache")
    assert_same(epoch(root, rescan=False), expected)


@not_on_windows("it changes files that this process has mapped")
def test_a_damaged_table_is_made_again(root):
    expected = epoch(root)
    for table in tables():
        table.write_bytes(table.read_bytes()[:-8] + bytes(8))
    assert_same(epoch(root, rescan=False), expected)
