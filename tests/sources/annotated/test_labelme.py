import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from support import predicting
from support.annotated import box_around, by_key, whole, write
from support.common import noise, save_image

from lightning_lazydata import errors
from lightning_lazydata.sources import Labelme


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def shape(label, kind, *points, **more):
    return {"label": label, "shape_type": kind, "points": points, "group_id": None, "flags": {}, **more}


def annotated(root, *shapes, name="a", **more):
    save_image(root / f"{name}.png", noise(len(name), 48, 64))
    content = {"shapes": shapes, "imagePath": f"{name}.png", "imageData": None, "imageWidth": 64, "imageHeight": 48}
    write(root / f"{name}.json", json.dumps(content | more))
    return {"name": "labelme", "root": str(root)}


SHAPES = [
    shape("nut", "rectangle", (20, 20), (4, 4)),
    shape("bolt", "polygon", (30, 2), (40, 2), (40, 8), (30, 8), group_id=1),
    shape("nut", "circle", (50, 30), (53, 34), group_id=1),
    shape("bolt", "mask", (30, 12), (33, 14), group_id=1, mask=encoded(np.full((3, 4), 255, np.uint8))),
    shape("tip", "point", (5, 5)),
    shape("nut", "polygon", (5, 5), (9, 9)),
    shape("edge", "linestrip", (5, 5), (9, 9), (1, 20)),
    shape("nut", "oriented_rectangle", (2, 30), (12, 30), (12, 40), (2, 40), flags={"difficult": True}),
]
BOXES = [[4, 4, 20, 20], [30, 2, 40, 15], [45, 25, 55, 35], [2, 30, 12, 40]]


def test_shapes_with_an_area_are_instances_by_label_and_group(tmp_path):
    dm = whole(annotated(tmp_path, *SHAPES) | {"masks": True})
    sample = by_key(dm)["a.png"]
    assert [dm.classes[label] for label in sample["labels"]] == ["nut", "bolt", "nut", "nut"]
    assert sample["boxes"].tolist() == BOXES == [box_around(mask.numpy()) for mask in sample["masks"]]
    assert sample["masks"].sum((1, 2)).tolist() == [256, 60 + 12, pytest.approx(25 * np.pi, abs=3), 100]
    assert sample["iscrowd"].tolist() == [0, 0, 0, 1]


def test_a_mask_of_classes_is_painted_in_the_order_of_the_shapes(tmp_path):
    names = ["b", "a", "_background_", "__ignore__"]
    source = annotated(tmp_path, *(shape(name, "rectangle", (at, 0), (5, 1)) for at, name in enumerate(names)))
    source |= {"masks": "classes"}
    with pytest.raises(errors.SourceError, match="ignore_index"):
        whole(source)
    labels = write(tmp_path / "labels.txt", "__ignore__\n_background_\na\nb\n")
    dm = whole(source | {"ignore_index": -1, "classes": str(labels)})
    assert dm.classes == ["background", "a", "b"]
    assert by_key(dm)["a.png"]["mask"][0, :6].tolist() == [2, 1, 0, -1, -1, 0]
    assert len(by_key(whole(source | {"masks": False}))["a.png"]["boxes"]) == 2


def test_planes_keep_both_classes_where_shapes_overlap(tmp_path):
    source = annotated(tmp_path, shape("a", "rectangle", (0, 0), (4, 4)), shape("b", "rectangle", (2, 2), (5, 5)))
    planes = by_key(whole(source | {"masks": "classes", "overlap": "planes"}))["a.png"]["target"]
    assert planes.sum((1, 2)).tolist() == [16, 9]


def test_each_file_finds_its_image(tmp_path):
    annotated(tmp_path / "train", SHAPES[0], name="renamed", imagePath="b.png")
    annotated(tmp_path / "train", SHAPES[0], name="b", imagePath="C:\\photos\\b.png")
    annotated(tmp_path / "train", SHAPES[0], name="inside", imageData=encoded(noise(9, 48, 64)))
    (tmp_path / "train/inside.png").unlink()
    annotated(tmp_path / "train/notes", SHAPES[0], name="far", imagePath="..\\other.png")
    (tmp_path / "train/notes/far.png").rename(tmp_path / "train/other.png")
    save_image(tmp_path / "train/new.png", noise(3))
    write(tmp_path / "train/settings.json", "[1]")
    dm = whole({"name": "labelme", "root": str(tmp_path)})
    assert {key: one["boxes"].tolist() for key, one in by_key(dm).items()} == {
        f"train/{name}": BOXES[:1] for name in ("b.png", "inside.json", "other.png", "renamed.png")
    }
    assert list(dm.keys("predict")) == ["train/new.png"]


def test_what_cannot_be_read_is_named(tmp_path):
    source = annotated(tmp_path, shape("a", "cuboid", (0, 0), (4, 4)))
    with pytest.raises(errors.SourceError, match=r"a\.json has a 'cuboid'"):
        whole(source)
    with pytest.raises(errors.SourceError, match="try data/source=labelme"):
        whole(source["root"])
    write(tmp_path / "a.json", '{"shapes": [{"lab')
    with pytest.raises(errors.SourceError, match=r"a\.json is not labelme's JSON"):
        Labelme(tmp_path).scan()


def test_ground_truth_comes_back_equal_from_the_writer(tmp_path):
    source = annotated(tmp_path / "data", *SHAPES)
    dm = whole(source, as_dict=False)
    results = json.loads(
        (predicting.write(tmp_path / "out", dm.dataloader("train", "eval")) / "results.json").read_text()
    )
    assert [[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in results)] == BOXES
    dm = whole(source | {"masks": "classes"}, as_dict=False)
    written = Image.open(predicting.write(tmp_path / "out", dm.dataloader("train", "eval")) / "masks/a.png")
    assert np.array_equal(written, dm.dataset("train", "eval")[0][1])
