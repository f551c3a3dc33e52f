"""YOLO's label lines, `data.yaml` and split lists, as tools write them."""

import numpy as np
import pytest
from support.annotated import advice, logged, save_images, splits_of, whole, write, write_yolo
from support.common import module, no_warning, save_image

from lightning_lazydata.errors import LazyDataError, SourceError
from lightning_lazydata.sources.annotated.yolo import Yolo

IDS = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3


@pytest.mark.parametrize("further", ["0.9", "0.9 1", "1 0.9", "0.9 7", "0.9 -1 -1 -1"])
def test_yolo_columns_after_the_box_are_no_polygon(tmp_path, further):
    write(save_images(tmp_path, "images/a.png") / "labels/a.txt", f"0 0.5 0.5 0.5 0.5 {further}\n")
    with pytest.raises(SourceError, match=r"a\.txt, line 1.*line_format to box"):
        Yolo(tmp_path).scan()
    assert whole(Yolo(tmp_path, line_format="box")).dataset("train")[0]["boxes"].tolist() == [[10, 5, 30, 15]]


def test_a_yolo_triangle_needs_other_polygons_or_the_setting(tmp_path):
    labels = write(save_images(tmp_path, "images/a.png") / "labels/a.txt", "0 0.5 0.5 0.5 0.2 0.9 0.7\n")
    with pytest.raises(SourceError, match="may be a triangle"):
        Yolo(tmp_path).scan()
    with no_warning():
        Yolo(tmp_path, line_format="polygon").scan()
        write(labels, "0 0.5 0.5 0.5 0.2 0.9 1\n0 0 0 0 1 1 1 1 0")
        assert len(Yolo(tmp_path).scan().box_labels[0]) == 2


def test_yolo_names_that_repeat_or_are_only_counted(tmp_path):
    write_yolo(tmp_path, 4)
    write(tmp_path / "data.yaml", "names: [a, a, b]")
    with pytest.raises(SourceError, match="'a' twice"):
        Yolo(tmp_path).scan()
    assert module(Yolo(tmp_path), accept="repeated_class_name").classes == ["background", "a", "b"]
    write(tmp_path / "data.yaml", "names: [a, b, c, a]")
    assert Yolo(tmp_path).scan().classes == ["background", "a", "b", "c"]
    write(tmp_path / "data.yaml", "nc: 5")
    assert Yolo(tmp_path).scan().classes == ["background", *"01234"]
    write(tmp_path / "data.yaml", "nc: 2")
    with pytest.raises(SourceError, match="not one of 0 to 1"):
        Yolo(tmp_path).scan()


@pytest.mark.parametrize(
    ("keys", "option"),
    [(["obj_train_data/a.png", "obj_Validation_data/b.png"], "images"), (["obj/a.png", "obj/b.png"], "lists")],
)
def test_darknets_own_splits_are_pointed_out(tmp_path, keys, option):
    for key, name in zip(keys, ("train", "Validation"), strict=True):
        write(save_images(tmp_path, key) / key.replace(".png", ".txt"), "0 0.5 0.5 0.5 0.5")
        write(tmp_path / f"{name}.txt", f"data/{key}\n")
    with no_warning():
        index = Yolo(tmp_path, **advice(Yolo(tmp_path).scan().meta.unused_splits, option)).scan()
        assert not Yolo(tmp_path, lists=False).scan().meta.unused_splits
    assert splits_of(index) == dict(zip(keys, ("train", "val"), strict=True))


@pytest.mark.parametrize("start", ["..", "cars-1", "/content/datasets/cars-1", r"C:\Users\me\cars"])
def test_roboflow_s_yaml_may_name_another_machine_and_a_test_folder_that_is_not_there(tmp_path, start):
    for split in ("train", "valid"):
        save_image(tmp_path / split / "images/a.png", IDS)
        write(tmp_path / split / "labels/a.txt", "0 0.5 0.5 0.5 0.5")
    places = f"train: {start}/train/images\nval: {start}/valid/images\ntest: ../test/images\n"
    write(tmp_path / "data.yaml", f"{places}names: [car]")
    with logged("for test.*left out"):
        assert list(Yolo(tmp_path).scan().keys) == ["train/images/a.png", "valid/images/a.png"]


def test_a_pose_is_not_taken_for_a_polygon(tmp_path):
    save_image(tmp_path / "images/a.png", IDS)
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2 0.45 0.45 2 0.55 0.55 2")
    with pytest.raises(LazyDataError, match=r"line 1.*kpt_shape"):
        Yolo(tmp_path).scan()


def test_a_label_file_may_end_in_capitals(tmp_path):
    source = write_yolo(tmp_path, 2)
    (tmp_path / "labels/001.txt").rename(tmp_path / "labels/001.TXT")
    assert [len(boxes) for boxes in Yolo(source["root"]).scan().box_labels] == [1, 2]
