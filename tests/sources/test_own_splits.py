"""The splits and groups that data has of its own are used where they are plain, and otherwise refused."""

import ast
import itertools
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from support.annotated import save_images, write
from support.common import module, noise, save_image
from support.containers import encoded, save_tar

from lightning_lazydata.errors import SourceError
from lightning_lazydata.index.groups import merge_groups
from lightning_lazydata.sources import Segmentation
from lightning_lazydata.sources.table import file

SPLITS = ("train", "val", "test")


def table(path, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".parquet":
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".jsonl":
        write(path, "\n".join(map(json.dumps, rows)))
    else:
        write(path, "\n".join(",".join(map(str, row)) for row in [columns, *(row.values() for row in rows)]))
    return {"name": "table", "root": path}


def texts(path, count=20, **columns):
    given = {"text": [f"text {n}" for n in range(count)], "y": ["cat", "dog"] * (count // 2), **columns}
    return table(path, **given) | {"text": "text", "label": "y"}


def dataset(**fields):
    items = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    items = [item | {"features": np.full(2, n), "label": n % 2} for n, item in enumerate(items)]
    return torch.utils.data.Subset(items, range(len(items)))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_a_column_of_split_names_gives_the_splits(tmp_path, monkeypatch, name):
    monkeypatch.setattr(file, "CHUNK_ROWS", 4)
    source = texts(tmp_path / name, subset=["Train"] * 15 + ["test"] * 5)
    for given in (source, source, dataset(part=["train"] * 15 + ["test"] * 5)):
        assert list(module(given).keys("test")) == ["15", "16", "17", "18", "19"]
    assert len(module(source | {"split": False}).keys("test")) == 2
    assert len(module({"predict": source}).keys("predict")) == 20
    assert module(source | {"label": "subset"}).classes == ["Train", "test"]


@pytest.mark.parametrize(
    "columns",
    [
        {"usage": ["Training"] * 16 + ["PublicTest", "PrivateTest"] * 2},
        {"usage": ["train"] * 16 + ["test", "restval", "", "test"]},
        {"usage": ["learn"] * 16 + ["test"] * 4},
        {"usage": ["train", "test"] * 10, "other": ["val", "train"] * 10},
    ],
)
def test_a_column_that_is_not_plainly_the_split_is_refused(tmp_path, columns):
    source = texts(tmp_path / "t.csv", **columns)
    with pytest.raises(SourceError, match=r"split='usage'.*split=false"):
        module(source).keys()
    assert len(module(source | {"split": False}).keys("train")) == 16


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
@pytest.mark.parametrize(("column", "values"), [("is_train", [1, 0]), ("is_valid", [False, True]), ("split", [0, 2])])
def test_a_split_that_is_written_as_flags_or_numbers_is_refused(tmp_path, name, column, values):
    source = texts(tmp_path / name, **{column: values * 10})
    with pytest.raises(SourceError, match=f"split='{column}'.*split=false"):
        module(source).keys()
    assert len(module(source | {"split": False}).keys("train")) == 16


def test_other_columns_with_such_words_are_no_split(tmp_path):
    source = texts(tmp_path / "t.csv", vehicle=["train", "bus"] * 10, arm=["control", "test"] * 10)
    assert len(module(source).keys("train")) == 16


@pytest.mark.parametrize("form", ["test.txt", "meta/test.txt", "test_list.txt", "test/", "Testing/"])
def test_class_folders_with_a_test_set_are_not_split_at_random(tmp_path, form):
    folders = ["train/"] * 4 + [form] if form.endswith("/") else [""] * 5
    keys = [f"{name}/{folder}{name}_{n}.png" for name in ("cat", "protest") for n, folder in enumerate(folders)]
    root = save_images(tmp_path / "data", *keys)
    if not form.endswith("/"):
        write(root / form, f"{keys[4]} 0\n{keys[9]} 1\n")
    with pytest.raises(SourceError, match="splits of its own") as caught:
        module(root).keys()
    share = ast.literal_eval(re.search(r"data\.split\.test=('.*?')", str(caught.value))[1])
    assert list(module(root, split={"test": share}).keys("test")) == [keys[4], keys[9]]
    assert len(module(root, accept="unused_splits").keys("train")) == 8


def test_a_text_file_that_lists_no_images_is_no_split(tmp_path):
    root = save_images(tmp_path, "cat/1.png", "dog/2.png", "test/3.png")
    write(root / "test.txt", "Try this with the new camera\n")
    assert module(root).classes == ["cat", "dog", "test"]


def test_shards_and_patterns_that_are_named_for_splits_give_them(tmp_path):
    for number, split in enumerate(("train", "val")):
        save_tar(tmp_path / f"{split}-000.tar", {f"{split}.png": encoded(noise(number)), f"{split}.cls": b"0"})
        write(tmp_path / f"{split}.txt", f"a line of {split}\n")
    assert list(module({"name": "webdataset", "root": tmp_path}).keys("val")) == ["val"]
    assert list(module({"name": "lines", "root": tmp_path / "*.txt"}).keys("val")) == ["val.txt:1"]


@pytest.mark.parametrize(("kind", "name"), [("table", "{}-00000-of-00001.parquet"), ("lines", "{}.jsonl")])
@pytest.mark.parametrize("splits", [["train"], ["train", "test"]])
def test_the_configs_of_a_repository_are_not_merged(tmp_path, kind, name, splits):
    for config in ("en", "fr"):
        for split in splits:
            table(tmp_path / "repo" / config / name.format(split), text=[f"{config} {split} {n}" for n in range(5)])
    source = {"name": kind, "text": "text"}
    with pytest.raises(SourceError, match=r"several data sets.*en, fr") as caught:
        module(source | {"root": tmp_path / "repo"}).keys()
    assert len(module(source | {"root": tmp_path / "repo/en"}).keys()) == 5 * len(splits)
    assert len(module(source | {"root": str(caught.value).split()[-1][:-1]}).keys()) == 10 * len(splits)
    (tmp_path / "repo/fr").rename(tmp_path / "repo/en/extra")
    with pytest.raises(SourceError, match=r"several data sets.*\., extra") as caught:
        module(source | {"root": tmp_path / "repo/en"}).keys()
    one, merged = re.search(r"such as (.*), or to merge them, to (.*)\.", str(caught.value)).groups()
    assert [len(module(source | {"root": root}).keys()) for root in (one, merged)] == [
        5 * len(splits),
        10 * len(splits),
    ]


def owners(dm, owner):
    return [{owner(key) for key in dm.keys(split)} for split in SPLITS]


@pytest.mark.parametrize("group", [7, "p7"])
def test_the_groups_of_a_datasets_items_stay_together(group):
    dm = module(dataset(group=[group * (n // 4 + 1) for n in range(40)]))
    assert list(map(len, owners(dm, lambda key: int(key) // 4))) == [8, 1, 1]


def test_rows_that_share_an_image_are_drawn_together(tmp_path):
    save_images(tmp_path, *(f"{n}.png" for n in range(20)))

    def rows(path, images, copies, folder="", **columns):
        ids = [f"{image}-{copy}" for image in images for copy in copies]
        files = [f"{folder}{name.partition('-')[0]}.png" for name in ids]
        return table(path, id=ids, file=files, **columns) | {"image": "file", "key": "id"}

    several = [rows(tmp_path / "a.csv", range(10), "a"), rows(tmp_path / "b/b.csv", range(10), "bc", "../")]
    by_two = rows(tmp_path / "g.csv", range(10), "ab", rater=range(20)) | {"group": "rater"}
    for source in (rows(tmp_path / "t.csv", range(10), "abcde"), several, by_two):
        assert list(map(len, owners(module(source), lambda key: key[0]))) == [8, 1, 1]
    one_each = rows(tmp_path / "u.csv", range(20), "a")
    assert module(one_each).keys("test") == module(one_each | {"group": "id"}).keys("test")


def test_pairs_that_chain_most_images_together_are_refused(tmp_path):
    save_images(tmp_path, *(f"{n}.png" for n in range(21)))
    source = table(tmp_path / "t.csv", a=range(20), b=range(1, 21)) | {"image": ["a", "b"]}
    with pytest.raises(SourceError, match=r"20 of 20 samples.*large_group"):
        module(source).keys()
    assert len(module(source, accept="large_group").keys("test")) == 2
    assert len(module(source, split={"val": 0, "test": 0}).keys("train")) == 20


@pytest.mark.parametrize("seed", range(5))
def test_merged_groups_are_the_connected_ones_in_any_order(seed):
    groups, *links = (rng := np.random.default_rng(seed)).integers(0, 90, (3, 30)).astype(np.uint64)
    ties = [{("group", group), *filter(None, values)} for group, *values in zip(groups, *links, strict=True)]
    near = np.array([[bool(one & other) for other in ties] for one in ties], float)
    expected = np.array([groups[row > 0].min() for row in np.linalg.matrix_power(near, 30)])
    order = rng.permutation(30)
    assert np.array_equal(merge_groups(groups[order], [link[order] for link in links]), expected[order])


def test_davis_without_lists_keeps_each_video_in_one_split(tmp_path):
    for video, frame in itertools.product(range(10), range(3)):
        save_image(tmp_path / f"JPEGImages/480p/{video}/{frame}.jpg", noise([video, frame], 20, 40))
        save_image(tmp_path / f"Annotations/480p/{video}/{frame}.png", np.ones((20, 40), np.uint8))
    dm = module(Segmentation(tmp_path))
    assert [len({key.split("/")[2] for key in dm.keys(split)}) for split in ("train", "val", "test")] == [8, 1, 1]
    assert len({key.split("/")[2] for key in module(Segmentation(tmp_path, lists=False)).keys("train")}) == 10
