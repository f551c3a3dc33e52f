"""Data that could be taken for something else without a word."""

import json
import tarfile

import cv2
import numpy as np
import pytest
from support.annotated import by_key, whole, write
from support.common import noise, save_image

from lightning_lazydata.errors import LazyDataError
from lightning_lazydata.sources.annotated.segmentation import Segmentation
from lightning_lazydata.sources.annotated.yolo import Yolo
from lightning_lazydata.sources.containers.arrays import Arrays
from lightning_lazydata.sources.datasets.map_style import Dataset
from lightning_lazydata.sources.labels.parse import typed_labels
from lightning_lazydata.sources.table.source import Table

IDS = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3


def labels_of(root, name, content, **options):
    for image in "ab":
        save_image(root / f"{image}.png", noise(0, 6, 8))
    index = Table(write(root / name, content), **options).scan()
    return index.columns["label"].tolist(), index.classes


@pytest.mark.parametrize("rows", [[[0, 1, 0], [1, 0, 1]], [[0, 1], [1, 0]]])
def test_a_row_of_zeros_and_ones_is_a_flag_for_each_class(tmp_path, rows):
    pairs, names = list(zip(["a.png", "b.png"], rows, strict=True)), ["x", "y", "z"][: len(rows[0])]
    records = "\n".join(json.dumps({"id": path, "y": row}) for path, row in pairs)
    assert labels_of(tmp_path, "t.jsonl", records, image="id", label="y", classes=names) == (rows, names)
    lines = "\n".join(" ".join([path, *map(str, row)]) for path, row in pairs)
    assert labels_of(tmp_path, "t.txt", lines, label_separator=" ") == (rows, ["0", "1", "2"][: len(names)])


def test_lists_of_the_ids_0_and_1_stay_classes_and_uneven_flags_are_refused(tmp_path):
    assert labels_of(tmp_path, "t.txt", "a.png 1\nb.png 0 1", label_separator=" ")[0] == [[0, 1], [1, 1]]
    with pytest.raises(LazyDataError, match=r"row 2.*each of the 3 classes"):
        labels_of(tmp_path, "t.txt", "a.png 1 0 0\nb.png 0 1", label_separator=" ")


def test_lists_as_pandas_writes_them_give_their_names(tmp_path):
    content = "id,y\na,\"['haze', 'road']\"\nb,['road']\n"
    found = labels_of(tmp_path, "t.csv", content, image="id", label="y", label_separator=",")
    assert found == ([[1, 1], [0, 1]], ["haze", "road"])


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_a_mask_with_three_16_bit_channels_keeps_its_ids(tmp_path, extension):
    save_image(tmp_path / "images/a.png", noise(0, 6, 8))
    write(tmp_path / f"masks/a.{extension}", cv2.imencode(f".{extension}", np.dstack([IDS] * 3).astype("u2"))[1])
    assert by_key(whole({"name": "segmentation", "root": tmp_path}))["images/a.png"]["mask"].tolist() == IDS.tolist()


@pytest.mark.parametrize("colours", [1, 3])
def test_a_mask_that_is_drawn_in_transparency_is_refused(tmp_path, colours):
    save_image(tmp_path / "images/a.png", noise(0, 6, 8))
    save_image(tmp_path / "masks/a.png", np.dstack([IDS * 0] * colours + [IDS * 127]))
    with pytest.raises(LazyDataError, match="only its transparency varies"):
        Segmentation(tmp_path).scan()


def test_a_test_folder_needs_no_masks_where_they_lie_beside_the_images(tmp_path):
    for name in ("train/a.png", "train/a_mask.png", "test/b.png"):
        save_image(tmp_path / name, IDS)
    index = Segmentation(tmp_path, images="{split}", masks="{split}", mask_suffix="_mask").scan()
    assert list(index.columns["_mask"]) == ["train/a_mask.png", ""]


@pytest.mark.parametrize("start", ["..", "cars-1", "/content/datasets/cars-1", r"C:\Users\me\cars"])
def test_roboflow_s_yaml_may_name_another_machine_and_a_test_folder_that_is_not_there(tmp_path, start):
    for split in ("train", "valid"):
        save_image(tmp_path / split / "images/a.png", IDS)
        write(tmp_path / split / "labels/a.txt", "0 0.5 0.5 0.5 0.5")
    places = f"train: {start}/train/images\nval: {start}/valid/images\ntest: ../test/images\n"
    write(tmp_path / "data.yaml", f"{places}names: [car]")
    with pytest.warns(UserWarning, match="for test.*left out"):
        assert list(Yolo(tmp_path).scan().keys) == ["train/images/a.png", "valid/images/a.png"]


def test_a_pose_is_not_taken_for_a_polygon(tmp_path):
    save_image(tmp_path / "images/a.png", IDS)
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2 0.45 0.45 2 0.55 0.55 2")
    with pytest.raises(LazyDataError, match=r"line 1.*kpt_shape"):
        Yolo(tmp_path).scan()


def test_labels_of_minus_one_and_one_get_a_warning_whose_advice_works():
    arrays = {"features": np.eye(3), "label": np.array([1, -1, 1])}
    with pytest.warns(UserWarning, match=r"classes=\[-1, 1\]"):
        Arrays(**arrays).scan()
    assert Arrays(**arrays, classes=[-1, 1]).scan().columns["label"].tolist() == [1, 0, 1]


def test_the_kind_of_text_labels_does_not_depend_on_the_order_of_a_set():
    for number in range(1, 30):
        assert typed_labels([f"0{number}", f"{number}.5"]).tolist() == [f"0{number}", f"{number}.5"]
        assert typed_labels([f"+{number}", f"{number}.5"]).tolist() == [number, number + 0.5]


@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        (None, {"label": "json:y"}, "null as its y"),
        ([1, 2], {"label": "json:y"}, r"\[1, 2\] as its y"),
        (0, {"mask": "npy", "mask_values": {2: 1}}, "mask_values cannot map"),
    ],
)
def test_a_shard_s_values_are_not_misread_in_silence(tmp_path, entry, options, message):
    save_image(tmp_path / "a.png", IDS)
    write(tmp_path / "a.json", json.dumps({"y": entry}))
    np.save(tmp_path / "a.npy", IDS)
    with tarfile.open(tmp_path / "s.tar", "w") as tar:
        for name in ("a.png", "a.json", "a.npy"):
            tar.add(tmp_path / name, name)
    with pytest.raises(LazyDataError, match=message):
        by_key(whole({"name": "webdataset", "root": tmp_path / "s.tar", **options}))


def test_an_item_s_labels_without_boxes_are_its_class():
    index = Dataset([{"image": IDS + number, "labels": number % 2} for number in range(3)]).scan()
    assert (index.columns["label"].tolist(), index.classes) == ([0, 1, 0], ["0", "1"])
