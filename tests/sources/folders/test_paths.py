"""Paths in tables, lists and annotations find their files, even if another machine wrote them."""

import json

import pytest
from support.annotated import by_key, save_images, whole, write
from support.common import module

from lightning_lazydata.errors import ConfigError, SourceError
from lightning_lazydata.sources import Coco, Table, Yolo


@pytest.mark.parametrize(
    "folder",
    ["/content/nuts/images/train", r"C:\Users\me\train", "data/images/train", "http://host:80/up/3", "../../x"],
)
def test_paths_from_another_machine_are_found_by_their_ends(tmp_path, folder):
    keys = ["images/train/a b.png", "images/train/c.png"]
    root = save_images(tmp_path / "d", *keys)
    written = [f"{folder}/{name}" for name in ("a%20b.png?v=1" if "http" in folder else "a b.png", "c.png")]
    write(root / "labels/train/c.txt", "0 0.5 0.5 0.5 0.5")
    write(root / "train.txt", "\n".join(written))
    write(root / "data.yaml", "train: train.txt\nnames: [nut]")
    write(root / "t.csv", "\n".join(["path", *written]))
    write(root / "c.json", json.dumps({"images": [{"id": n, "file_name": p} for n, p in enumerate(written)]}))
    for source in (Yolo(root), Table(root / "t.csv", image="path"), Coco(root / "c.json")):
        assert list(source.scan().keys) == keys
    assert by_key(whole(Yolo(root)))[keys[1]]["boxes"].tolist() == [[10, 5, 30, 15]]
    assert list(module({"root": root, "classes": []}, split={"val": written[:1], "test": 0}).keys("val")) == keys[:1]


def test_a_path_that_fits_two_files_is_refused(tmp_path):
    save_images(tmp_path, "a/1.png", "b/1.png")
    with pytest.raises(SourceError, match=r"/old/1\.png.*could be a/1\.png, b/1\.png"):
        Table(write(tmp_path / "t.csv", "path\n/old/1.png"), image="path").scan()
    with pytest.raises(ConfigError, match="several samples are named"):
        module(tmp_path, split={"val": ["/old/1.png"]}).keys("val")


@pytest.mark.parametrize("missing", ["/old/cats/2.png", "/old/foxes/1.png", "/old/val/dogs/2.png", "foxes/2.png"])
def test_a_missing_file_does_not_pass_for_another_of_its_name(tmp_path, missing):
    save_images(tmp_path, "cats/0.png", "train/dogs/1.png", "train/dogs/2.png")
    table = Table(write(tmp_path / "t.csv", f"path\n/old/train/dogs/1.png\n{missing}"), image="path")
    assert list(table.scan().keys) == ["train/dogs/1.png", missing]


def test_ids_that_pandas_wrote_as_floats_find_their_files(tmp_path):
    save_images(tmp_path, "1.png", "2.0.png", "2.png", "003.png")
    path = write(tmp_path / "t.csv", "id,other\n1.0,3.0\n")
    for template, key in {"{id}.png": "1.png", "id": "1.png", "{other:03d}": "003.png"}.items():
        assert list(Table(path, image=template).scan().keys) == [key]
    assert list(Table(write(path, "id\n2.0"), image="{id}.png").scan().keys) == ["2.0.png"]


@pytest.mark.parametrize("line", ["{}.jpg 0", "cat/{}.jpg\tcat", "{} -1", "/old/cat/{}.jpg,0,1", '"{}.jpg" big cat'])
def test_a_split_list_may_have_a_label_after_each_name(tmp_path, photos, line):
    path = write(tmp_path / "val.txt", "\n".join(line.format(f"cat_00{n}") for n in (1, 2)))
    assert sorted(module(photos, split={"val": str(path)}).keys("val")) == ["cat/cat_001.jpg", "cat/cat_002.jpg"]
