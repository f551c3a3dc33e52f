"""Folders laid out as Pascal VOC and DAVIS are, with their split lists."""

import numpy as np
import pytest
from support.annotated import advice, save_images, splits_of, unchanged, voc_xml, write, write_voc
from support.common import module, save_image

from lightning_lazydata.errors import SourceError
from lightning_lazydata.sources import Segmentation, Voc


def test_vocs_lists_for_each_class_are_pointed_out(tmp_path):
    write_voc(tmp_path, 4)
    lists = {
        "cat_train": "000 1\n001 -1",
        "dog_train": "001.png  1",
        "cat_val": "002 1",
        "cat_trainval": "000 1\n002 1",
    }
    for name, text in lists.items():
        write(tmp_path / f"ImageSets/Main/{name}.txt", text)
    dm = unchanged(Voc(tmp_path, **advice(Voc(tmp_path).scan().meta.unused_splits, "lists")))
    assert (len(dm.keys("train")), list(dm.keys("val"))) == (2, ["JPEGImages/002.png"])


def test_vocs_segmentation_layout_needs_no_argument(tmp_path):
    save_images(tmp_path, *(f"JPEGImages/{name}.jpg" for name in "abcd"))
    mask = np.repeat(np.uint8([0, 2, 255, 1]), 10)[None].repeat(20, 0)
    for name, split in zip("ab", ("train", "val"), strict=True):
        save_image(tmp_path / f"SegmentationClass/{name}.png", mask)
        write(tmp_path / f"ImageSets/Segmentation/{split}.txt", name)
    write(tmp_path / "ImageSets/Segmentation/test.txt", "c")
    with pytest.raises(SourceError, match="data/source=segmentation"):
        module(tmp_path).keys()
    write(tmp_path / "Annotations/a.xml", voc_xml(40, 20, []))
    dm = unchanged({"name": "segmentation", "root": tmp_path})
    assert [list(dm.keys(split)) for split in ("train", "val", "test")] == [[f"JPEGImages/{n}.jpg"] for n in "abc"]
    assert dm.num_classes == 3 and np.array_equal(dm.dataset("val")[0]["mask"], mask)


def test_davis_is_split_by_its_videos(tmp_path):
    for video, split in (("bear", "train"), ("swan", "val")):
        write(tmp_path / f"ImageSets/2017/{split}.txt", video)
        for frame in "01":
            save_images(tmp_path, f"JPEGImages/480p/{video}/{frame}.jpg")
            save_image(tmp_path / f"Annotations/480p/{video}/{frame}.png", np.ones((20, 40), np.uint8))
    with pytest.raises(SourceError, match="data/source=segmentation"):
        module(tmp_path).keys()
    assert list(splits_of(Segmentation(tmp_path).scan()).values()) == ["train", "train", "val", "val"]
