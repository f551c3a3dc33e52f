"""COCO, VOC and YOLO."""

import json
import re

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from support import annotated
from support.annotated import (
    box_around,
    by_key,
    logged,
    save_turned,
    stored,
    unchanged,
    voc_xml,
    whole,
    write,
    write_coco,
    write_voc,
    write_yolo,
)
from support.common import module, noise, ready, save_image
from support.predicting import Oracle
from support.training import quiet_trainer
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from torchvision.ops import box_area

from lightning_lazydata import Pipeline, errors
from lightning_lazydata.sources import base

FORMATS = ("coco", "voc", "yolo")


def describe(root, kind, images, points=None):
    """Writes one format's annotations. `images` maps a file in images/ to its width, height and (name, *box) rows."""
    names = sorted({row[0] for _, _, rows in images.values() for row in rows})
    content = {"images": [], "annotations": [], "categories": [{"id": 3 * n, "name": c} for n, c in enumerate(names)]}
    for file, (w, h, rows) in images.items():
        content["images"].append({"id": file, "file_name": file, "width": w, "height": h})
        lines = ""
        for name, x0, y0, x1, y1 in rows:
            box = {"image_id": file, "category_id": 3 * names.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            content["annotations"].append(box | ({"keypoints": points[file]} if points else {}))
            if kind == "yolo":
                lines += (
                    f"{names.index(name)} {(x0 + x1) / 2 / w} {(y0 + y1) / 2 / h} {(x1 - x0) / w} {(y1 - y0) / h}\n"
                )
        stem = file.rpartition(".")[0]
        write(root / f"labels/{stem}.txt", lines)
        write(root / f"Annotations/{stem}.xml", voc_xml(w, h, rows))
    write(root / "classes.txt", "\n".join(names))
    write(root / "annotations.json", json.dumps(content))
    return {"name": kind, "root": root}


def assert_objects(dm, sample, expected, atol=1e-3):
    assert [dm.classes[label] for label in sample["labels"]] == [row[0] for row in expected]
    boxes = torch.tensor([row[1:] for row in expected], dtype=torch.float32).reshape(-1, 4)
    torch.testing.assert_close(sample["boxes"], boxes, atol=atol, rtol=0)


@pytest.mark.parametrize("kind", FORMATS)
def test_boxes_keep_fractions_are_clipped_and_empty_ones_are_dropped_and_counted(tmp_path, kind):
    for name in "ab":
        save_image(tmp_path / f"images/{name}.png", noise(0))
    rows = [("ant", 5, 5, 5, 9), ("bee", 1.5, 2.25, 20.5, 30), ("ant", 50, 0, 60, 9), ("cow", -4, 30, 55, 44)]
    source = describe(tmp_path, kind, {"a.png": (48, 40, rows), "b.png": (48, 40, [])})
    with logged(r"dropped 2 annotations with an empty box, in images/a\.png"):
        dm = whole(source, storage="memmap")
    assert dm.classes == ["background", "ant", "bee", "cow"]
    assert_objects(dm, by_key(dm)["images/a.png"], [rows[1], ("cow", 0, 30, 48, 40)])
    assert_objects(dm, by_key(dm)["images/b.png"], [])


@pytest.mark.parametrize("kind", FORMATS)
def test_classes_fixes_the_order_by_name(tmp_path, kind):
    save_image(tmp_path / "images/a.png", noise(0))
    source = describe(tmp_path, kind, {"a.png": (48, 40, [("no", 1, 1, 9, 9), ("010", 2, 2, 9, 9)])})
    for given in (["no", "x", "010"], ["background", "no", "x", "010"]):
        dm = whole(source | {"classes": given})
        assert dm.classes == ["background", "no", "x", "010"]
        assert dm.dataset("train")[0]["labels"].tolist() == [1, 3]
    with pytest.raises(errors.SourceError, match=r"'010', which data\.source\.classes lacks"):
        whole(source | {"classes": ["no"]})


@pytest.mark.parametrize("kind", FORMATS)
def test_labels_follow_their_boxes_through_crops(tmp_path, kind):
    scene = np.zeros((60, 90, 3), np.uint8)
    rows = [("b", 2, 4, 22, 24), ("r", 36, 34, 56, 56), ("g", 68, 6, 88, 30)]
    for name, x0, y0, x1, y1 in rows:
        scene[y0:y1, x0:x1, "rgb".index(name)] = 255
    save_image(tmp_path / "images/a.png", scene)
    pipeline = Pipeline(
        fixed=[A.Resize(120, 180, interpolation=0)], train=[A.RandomCrop(70, 70), A.HorizontalFlip()], normalize=None
    )
    dm = ready(describe(tmp_path, kind, {"a.png": (90, 60, rows)}), pipeline=pipeline)
    seen = set()
    for _ in range(25):
        (((image,), (target,)),) = dm.train_dataloader()
        shown = [
            (name, *box_around(image["rgb".index(name)].numpy())) for name in "brg" if image["rgb".index(name)].any()
        ]
        assert_objects(dm, target, shown, atol=0.01)
        seen.add(tuple(row[0] for row in shown))
    assert len(seen) > 3


@pytest.mark.parametrize("kind", FORMATS)
def test_boxes_and_keypoints_agree_with_rotated_photos(tmp_path, kind):
    scene, dot = np.zeros((2, 40, 48), np.uint8)
    scene[4:12, 8:28] = dot[5, 10] = 255
    images, points = {}, {}
    for orientation in range(1, 9):
        # YOLO's files have no size, which is what tells that a tool annotated the stored pixels.
        for drawn in {1, orientation if orientation > 4 and kind != "yolo" else 1}:
            for extension in ("jpg", "png", "tif"):
                file = f"{orientation}_{drawn}_{extension}.{extension}"
                save_turned(tmp_path / "images" / file, scene, orientation)
                height, width = stored(scene, drawn).shape
                images[file] = (width, height, [("bar", *box_around(stored(scene, drawn)))])
                points[file] = [*box_around(stored(dot, drawn))[:2], 2, 0, 0, 0]
    # One box that fits only the stored pixels decides for the photos that have the stored size.
    save_turned(tmp_path / "images/telling.png", noise(0, 80, 20), 6)
    images["telling.png"], points["telling.png"] = (80, 20, [("bar", 60, 0, 70, 9)]), [0] * 6
    dm = whole(describe(tmp_path, kind, images, points))
    for sample in (sample for key, sample in by_key(dm).items() if "telling" not in key):
        assert box_around(sample["image"][0].numpy() > 127) == [8, 4, 28, 12]
        assert_objects(dm, sample, [("bar", 8, 4, 28, 12)])
        assert kind != "coco" or sample["keypoints"].tolist() == [[[10, 5, 2], [0, 0, 0]]]


def test_a_box_covers_the_same_scene_on_real_photos_in_every_orientation(real_data, tmp_path):
    files = {f"Landscape_{number}.jpg": (1800, 1200, [("falls", 900, 100, 1500, 700)]) for number in range(9)}
    source = describe(tmp_path, "coco", files) | {"images": real_data / "exif"}
    dm = whole(source, pipeline=Pipeline.preset("detection", size=90))
    expected = np.asarray(Image.open(real_data / "exif/Landscape_1.jpg").resize((90, 60), Image.Resampling.BOX)) / 255
    for sample in by_key(dm).values():
        assert_objects(dm, sample, [("falls", 45, 5, 75, 35)])
        assert np.abs(sample["image"].permute(1, 2, 0).numpy() - expected)[5:35, 45:75].mean() < 0.03


@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_annotations_for_another_size_are_refused_and_those_without_one_are_used(tmp_path, kind):
    save_image(tmp_path / "images/a.png", noise(0))
    rows = [("ant", 1, 2, 60, 30)]
    with pytest.raises(errors.UnreadableError, match="its image is 48x40, but its annotations are for 96x80"):
        whole(describe(tmp_path, kind, {"a.png": (96, 80, rows)}), storage="memmap")
    dm = whole(describe(tmp_path, kind, {"a.png": (0, 0, rows)}))
    assert_objects(dm, dm.dataset("train")[0], [("ant", 1, 2, 48, 30)])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_moved_box_redoes_its_image_and_a_changed_class_redoes_nothing(tmp_path, kind, caplog, monkeypatch):
    monkeypatch.setattr(base, "SETTLED_NS", 0)
    images = {f"{number:02d}.png": (48, 40, [("ant", 1, 1, 9, 9), ("bee", 2, 2, 9, 9)]) for number in range(40)}
    for number, file in enumerate(images):
        save_image(tmp_path / "data/images" / file, noise(number))
    whole(describe(tmp_path / "data", kind, images), storage="memmap")
    for rows, line in (
        ([("bee", 1, 1, 9, 9), ("bee", 2, 2, 9, 9)], "reusing 40 samples$"),
        ([("bee", 1, 1, 9, 9), ("bee", 2, 2, 9, 19)], "reusing 39 samples; 1 changed"),
    ):
        caplog.clear()
        dm = whole(describe(tmp_path / "data", kind, images | {"00.png": (48, 40, rows)}), storage="memmap")
        assert_objects(dm, dm.dataset("train")[0], rows)
        assert any(re.match(line, message) for message in caplog.messages)


@pytest.mark.slow
def test_the_default_batch_of_each_format_goes_straight_into_faster_rcnn(tmp_path):
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=4, min_size=64, max_size=64)
    for writer in (write_coco, write_voc, write_yolo):
        dm = ready(writer(tmp_path / writer.__name__, 5), pipeline="auto", split={"val": 0, "test": 0})
        ((images, targets),) = dm.train_dataloader()
        assert sorted(len(target["boxes"]) for target in targets) == [0, 1, 1, 2, 2]
        assert all(image.min() >= 0 and image.max() <= 1 and image.shape[2] == 640 for image in images)
        with torch.no_grad():
            assert torch.isfinite(sum(model(images, targets).values()))


@pytest.mark.parametrize(
    ("writer", "file", "old", "new", "message"),
    [
        (write_coco, "annotations.json", '"category_id": 6', '"category_id": 7', "has the category_id 7"),
        (write_coco, "annotations.json", '"image_id": 101', '"image_id": 9', "for the image_id 9"),
        (write_coco, "annotations.json", '"id": 101', '"id": 100', "two images the same id"),
        (write_coco, "annotations.json", "001.png", "000.png", r"000\.png is listed twice"),
        (write_coco, "annotations.json", '"bbox"', '"box"', "an object with no bbox"),
        (write_coco, "annotations.json", ".png", ".jpg", r"lists 000\.jpg.*data\.source\.images"),
        (write_coco, "annotations.json", '"dog"', '"background"', "boxes of the class 'background'"),
        (write_voc, "Annotations/001.xml", "</annotation>", "", r"001\.xml cannot be read as XML"),
        (write_voc, "Annotations/001.xml", "<xmin>2<", "<xmin>2,5<", r"001\.xml has <xmin>2,5</xmin>"),
        (write_voc, "Annotations/001.xml", "bndbox", "polygon", "with no <bndbox>"),
        (write_voc, "Annotations/001.xml", "dog", "", "no <name>"),
        (write_yolo, "labels/001.txt", "\n2 ", "\n3 ", r"001\.txt, line 2.*not one of 0 to 2"),
        (write_yolo, "labels/001.txt", "\n2 ", "\n\nfox ", "line 3.*is not a class id and 4 numbers"),
        (write_yolo, "labels/001.txt", "\n", " 0.9\n", "line 1.*is not a class id and 4 numbers"),
        (write_yolo, "labels/001.txt", "\n2 0.", "\n2 30.", "not in fractions of the image"),
        (write_yolo, "data.yaml", "]", "", "not valid YAML"),
        (write_yolo, "data.yaml", "[cat, dog, fox]", "{0: cat, 2: fox}", "one for each id"),
        (write_yolo, "data.yaml", "names", "train: photos\nnames", "gives 'photos' for train"),
    ],
)
def test_a_bad_annotation_gets_its_file_and_cause(tmp_path, writer, file, old, new, message):
    source = writer(tmp_path, 3)
    write(tmp_path / file, (tmp_path / file).read_text().replace(old, new))
    with pytest.raises(errors.LazyDataError, match=message):
        whole(source)


@pytest.mark.parametrize("kind", FORMATS)
def test_images_without_any_annotations_name_the_option(tmp_path, kind):
    save_image(tmp_path / "images/a.png", noise(0))
    with pytest.raises(errors.MissingFileError, match=r"data\.source\.annotations"):
        whole({"name": kind, "root": tmp_path})


@pytest.mark.parametrize("writer", [write_coco, write_voc, write_yolo])
def test_files_saved_on_windows_give_the_same(tmp_path, writer):
    source = writer(tmp_path, 4)
    clean = by_key(whole(source))
    for path in [path for path in tmp_path.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".yaml")]:
        write(path, "\ufeff" + path.read_text().replace("\n", " \r\n\r\n"))
    torch.testing.assert_close(by_key(whole(source)), clean)


@pytest.mark.parametrize("file", ["instances", "person_keypoints"])
def test_real_coco_is_what_its_json_says(real_data, file):
    root = real_data / "coco"
    given = {} if file == "instances" else {"annotations": "annotations/person_keypoints_{split}.json"}
    dm = unchanged({"name": "coco", "root": root, **given})
    counts = []
    for split in ("train", "val"):
        content = json.loads((root / f"annotations/{file}_{split}2017.json").read_text())
        names = {category["id"]: category["name"] for category in content["categories"]}
        assert dm.classes == ["background", *(names[number] for number in sorted(names))]
        samples = by_key(dm, split)
        assert len(samples) == len(content["images"])
        for image in content["images"]:
            sample = samples[f"{split}2017/{image['file_name']}"]
            own = [a for a in content["annotations"] if a["image_id"] == image["id"]]
            corners = [
                np.cumsum(np.reshape(a["bbox"], (2, 2)), 0).clip(0, [image["width"], image["height"]]) for a in own
            ]
            assert_objects(dm, sample, [(names[a["category_id"]], *c.flat) for a, c in zip(own, corners, strict=True)])
            assert sample["iscrowd"].tolist() == [a["iscrowd"] for a in own]
            assert sample["image_id"] == image["id"]
            if given:
                assert sample["keypoints"].shape == (len(own), 17, 3)
                assert sample["keypoints"].flatten(1).tolist() == [a["keypoints"] for a in own]
            counts.append(len(own))
    assert min(counts) == 0 < max(counts)


def test_only_keypoints_get_a_preset_without_a_flip(real_data):
    for file, flips in (("instances", True), ("person_keypoints", False)):
        dm = module({"name": "coco", "root": real_data / f"coco/annotations/{file}_val2017.json"}, pipeline="auto")
        assert ("HorizontalFlip" in repr(dm.pipeline)) == flips
        assert dm.keys("train")[0].startswith("../val2017/")


def test_coco_as_roboflow_exports_it_with_a_crowd_and_a_test_set_without_annotations(tmp_path):
    categories = [{"id": 10, "name": "late"}, {"id": 0, "name": "background"}, {"id": 2, "name": "early"}]
    image = {"id": 0, "file_name": "a.png", "width": 48.0, "height": "40"}
    crowd = {"image_id": 0, "category_id": 10, "bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"counts": "x"}}
    for seed, folder in enumerate(("train", "valid", "test")):
        save_image(tmp_path / folder / "a.png", noise(seed))
        content = {"images": [image], "categories": categories} | ({} if folder == "test" else {"annotations": [crowd]})
        write(tmp_path / folder / "_annotations.coco.json", json.dumps(content))
    dm = unchanged({"name": "coco", "root": tmp_path})
    assert dm.classes == ["background", "early", "late"]
    sample = by_key(dm, "val")["valid/a.png"]
    assert (sample["labels"].tolist(), sample["iscrowd"].tolist()) == ([2], [1])
    assert "boxes" not in by_key(dm, "predict")["test/a.png"]


def test_real_voc_is_what_its_xml_says(real_data):
    root = real_data / "blood-cells-voc"
    with logged("dropped 2 annotations"):
        dm = unchanged({"name": "voc", "root": root})
    assert dm.classes == ["background", "Platelets", "RBC", "WBC"]
    pattern = r"(?s)<name>(\w+)<.*?<xmin>(\d+).*?<ymin>(\d+).*?<xmax>(\d+).*?<ymax>(\d+)"
    for split in ("train", "val", "test"):
        stems = (root / f"ImageSets/Main/{split}.txt").read_text().split()
        samples = by_key(dm, split)
        assert list(samples) == [f"JPEGImages/{stem}.jpg" for stem in stems]
        for stem, sample in zip(stems, samples.values(), strict=True):
            found = re.findall(pattern, (root / f"Annotations/{stem}.xml").read_text())
            assert_objects(dm, sample, [(name, *map(int, box)) for name, *box in found if box[0] != box[2]])


def test_voc_lists_give_the_splits_and_a_wrong_line_is_named(tmp_path):
    source = write_voc(tmp_path, 6)
    write(tmp_path / "ImageSets/Main/trainval.txt", "\ufeff000\r\n001.png\r\n\r\nJPEGImages\\003.png\r\n004 \r\n")
    write(tmp_path / "ImageSets/Main/val.txt", "004\n")
    write(tmp_path / "ImageSets/Main/cat_train.txt", "000 -1\n")
    write(tmp_path / "ImageSets/Main/test.txt", "005")
    dm = unchanged(source)
    assert [[key[-5] for key in dm.keys(split)] for split in ("train", "val", "test")] == [list("013"), ["4"], ["5"]]
    for content, message in (("005\n077\n", r"test\.txt, line 2.*no image named '077'"), ("000", "in both")):
        write(tmp_path / "ImageSets/Main/test.txt", content)
        with pytest.raises(errors.LazyDataError, match=message):
            unchanged(source)


def test_voc_files_may_lie_beside_their_images_and_a_photo_without_one_is_for_predict(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", noise(0))
    part = "<part><name>hand</name><bndbox><xmin>3</xmin><ymin>3</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></part>"
    xml = voc_xml(48, 40, [("élan", 1, 2, 9, 9)]).replace("<bndbox>", f"<difficult>1</difficult>{part}<bndbox>")
    write(tmp_path / "a.xml", f'<?xml version="1.0" encoding="iso-8859-1"?>{xml}'.encode("latin-1"))
    with logged(r"no annotation file for 1 image, left for predict: b\.png"):
        dm = whole({"name": "voc", "root": tmp_path})
    (sample,) = by_key(dm).values()
    assert_objects(dm, sample, [("élan", 1, 2, 9, 9)])
    assert sample["iscrowd"].tolist() == [1]
    assert list(dm.keys("predict")) == ["b.png"]


def test_real_yolo_is_what_its_text_files_say(real_data):
    root = real_data / "yolo"
    names = re.findall(r"(?m)^ +\d+: (.+)$", (root / "config.yaml").read_text())
    dm = unchanged({"name": "yolo", "root": root})
    assert dm.classes == ["background", *names] and len(names) == 80
    without = 0
    for split, count in (("train", 9), ("val", 4)):
        samples = by_key(dm, split)
        assert len(samples) == count
        for key, sample in samples.items():
            file, size = root / key.replace("images", "labels").replace(".jpg", ".txt"), Image.open(root / key).size
            rows = np.loadtxt(file, ndmin=2) if file.exists() else []
            without += not file.exists()
            corners = [np.clip([r[1:3] - r[3:] / 2, r[1:3] + r[3:] / 2], 0, 1) * size for r in rows]
            assert_objects(dm, sample, [(names[int(r[0])], *c.flat) for r, c in zip(rows, corners, strict=True)])
    assert without == 1


@pytest.mark.parametrize(
    ("image", "labels", "files", "options"),
    [
        ("train/images", "train/labels", {"data.yaml": "train: ../train/images\nval:\nnc: 2\nnames: [x, no]"}, {}),
        ("set/images/a", "set/labels/a", {"d.yml": "path: set\ntrain: [images/a]\nnames: {0: x, 1: no}"}, {}),
        ("images/a", "labels/a", {"d.yaml": "path: /gone\ntrain: images\\a\nnames: [x, no]"}, {}),
        ("images", "labels", {"d.yaml": "train: t.txt\nnames: [x, no]", "t.txt": ".\\images\\p.png\r\n"}, {}),
        (".", ".", {"classes.txt": "x\r\nno\r\n"}, {}),
        (
            "photos/train",
            "boxes/train",
            {},
            {"images": "photos/{split}", "annotations": "boxes/{split}", "classes": ["x", "no"]},
        ),
    ],
)
def test_yolo_is_found_as_each_tool_lays_it_out_and_a_polygon_gives_its_box(tmp_path, image, labels, files, options):
    save_image(tmp_path / image / "p.png", noise(0))
    write(tmp_path / labels / "p.txt", "1 0.5 0.5 0.5 0.5\n0 0.25 0 0.5 0.25 0 0.5 0 0\n")
    for name, content in files.items():
        write(tmp_path / name, content)
    dm = whole({"name": "yolo", "root": tmp_path, **options})
    assert_objects(dm, dm.dataset("train")[0], [("no", 12, 10, 36, 30), ("x", 0, 0, 24, 20)])


def test_yolo_never_validates_on_its_training_images(tmp_path):
    source = write_yolo(tmp_path)
    write(tmp_path / "data.yaml", "train: images\nval: images\n")
    with logged("the same images for train and val"):
        dm = unchanged(source | {"root": tmp_path / "data.yaml"})
    assert (len(dm.keys("train")), len(dm.keys("val"))) == (18, 2)
    assert dm.classes == ["background", "0", "1", "2"]


def test_joined_formats_match_their_classes_by_name(tmp_path):
    parts, rows = [], [[("cow", 1, 1, 9, 9)], [("ant", 2, 2, 9, 9), ("cow", 3, 3, 9, 9)], [("bee", 4, 4, 9, 9)]]
    for kind, own in zip(FORMATS, rows, strict=True):
        save_image(tmp_path / kind / "images/a.png", noise(0))
        parts.append(describe(tmp_path / kind, kind, {"a.png": (48, 40, own)}, {"a.png": [5, 5, 2]}))
    dm = whole(parts, storage="memmap")
    assert dm.classes == ["background", "ant", "bee", "cow"]
    for sample, own in zip(by_key(dm).values(), rows, strict=True):
        assert_objects(dm, sample, own)
        assert sample["keypoints"].shape == (len(own), 1, 3)


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_evaluation_has_each_objects_area_in_the_source_also_from_an_export(tmp_path, kind):
    source = getattr(annotated, f"write_{kind}")(tmp_path / "data")
    whole = module(source, pipeline="plain").dataset("val")
    dm = module(source, pipeline={"name": "detection", "size": 20})
    dm.export(tmp_path / "out")
    for one in (dm, module({"name": "exported", "root": tmp_path / "out"}, pipeline="auto")):
        assert "area" not in next(iter(one.train_dataloader()))[1][0]
        for target, (_, original) in zip(next(iter(one.val_dataloader()))[1], whole, strict=True):
            torch.testing.assert_close(target["area"], box_area(original["boxes"]), rtol=1e-3, atol=0)


@pytest.mark.parametrize("told_by", ["preset", "checkpoint", "earlier checkpoint"])
def test_a_detector_gets_new_photos_of_several_sizes_as_a_list(tmp_path, told_by):
    sizes = [(20, 32), (20, 32), (32, 24), (16, 32)]
    for number, size in enumerate(sizes):
        save_image(tmp_path / f"new/{number}.png", noise(number, *size))
    pipeline = {"name": "detection", "size": 32} if told_by == "preset" else Pipeline(fixed=[A.LongestMaxSize(32)])
    dm = module({"predict": str(tmp_path / "new")}, pipeline=pipeline, batch_size=2, num_workers=0)
    if told_by != "preset":
        with pytest.raises(errors.BatchError, match="eval_batch_size=1"):
            list(dm.predict_dataloader())
        (trained := whole(write_coco(tmp_path / "old", 4))).train_dataloader()
        state = trained.state_dict()
        dm.load_state_dict(state if told_by == "checkpoint" else {k: v for k, v in state.items() if k != "boxes"})
    alike, unlike = quiet_trainer().predict(Oracle(lambda batch: batch), dm)
    assert alike.shape == (2, 3, 20, 32)
    assert [image.shape for image in unlike] == [(3, 32, 24), (3, 16, 32)]
