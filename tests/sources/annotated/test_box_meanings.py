"""The fields that change what a box means, and the photos that it may have been drawn on."""

import json

import albumentations as A
import pytest
from support import predicting
from support.annotated import by_key, save_turned, unchanged, voc_xml, whole, write, write_yolo
from support.common import noise, save_image

from lightning_lazydata import LazyDataModule, Pipeline, errors
from lightning_lazydata.sources import Coco
from lightning_lazydata.sources.decoding.images import ImageHeader


def coco(path, images, size=(64, 48), categories=((1, "nut"),), **more):
    """`images` maps a file's name to its annotations, or their boxes."""
    content = {
        "images": [{"id": name, "file_name": name, "width": size[0], "height": size[1]} for name in images],
        "annotations": [
            {"image_id": name, "category_id": 1, **(one if isinstance(one, dict) else {"bbox": one})}
            for name, own in images.items()
            for one in own
        ],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }
    return {"name": "coco", "root": str(write(path, json.dumps(content | more)))}


def one_image(root, *annotations, **more):
    save_image(root / "a.png", noise(0, 48, 64))
    return coco(root / "a.json", {"a.png": annotations}, **more)


def boxes(source):
    return {key: sample["boxes"].tolist() for key, sample in by_key(whole(source)).items()}


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [24, 36, -8, -24]},
        {"bbox": [16, 12, 8, 24], "rotation": "0", "angle": "", "theta": "0.0e-3"},
        {"bbox": [16, 12, 24, 36], "bbox_mode": 0},
        {"bbox": [16, 12, 24, 36], "bbox_mode": "BoxMode.XYXY_ABS"},
        {"bbox": [16, 12, 24, 36], "bbox_format": "xyxy"},
        {"bbox": [0.25, 0.25, 0.125, 0.5], "bbox_mode": 3},
        {"bbox": [20, 24, 24, 8, -90], "bbox_mode": 4},
        {"bbox": [8, 20, 24, 8], "segmentation": [], "attributes": {"occluded": False, "rotation": 270.0}},
        {"bbox": [16, 12, 8, 24], "segmentation": [[16, 12, 24, 12, 24, 36]], "attributes": {"rotation": 30}},
    ],
)
def test_a_coco_box_is_read_as_its_fields_say(tmp_path, annotation):
    assert boxes(one_image(tmp_path, annotation)) == {"a.png": [[16, 12, 24, 36]]}


@pytest.mark.parametrize(
    ("annotation", "message", "options"),
    [
        ([0.25, 0.25, 0.125, 0.5], "unit=fractions", {"unit": "fractions"}),
        ([20, 24, 24, 8, 90], "box_format", {"box_format": "cxcywha"}),
        ({"bbox": [16, 12, 24, 36], "bbox_mode": "corners"}, "box_format", {"box_format": "xyxy"}),
    ],
)
def test_a_coco_box_of_unknown_meaning_is_refused_with_its_setting(tmp_path, annotation, message, options):
    with pytest.raises(errors.SourceError, match=message):
        whole(source := one_image(tmp_path, annotation))
    assert boxes(source | options) == {"a.png": [[16, 12, 24, 36]]}


def test_an_angle_of_unknown_unit_is_refused(tmp_path):
    with pytest.raises(errors.SourceError, match="rotated_boxes"):
        whole(one_image(tmp_path, {"bbox": [1, 1, 9, 9], "angle": 0.5}))
    write(tmp_path / "a.xml", voc_xml(64, 48, [("nut", 1, 1, 9, 9)]).replace("</name>", "</name><angle>0.5</angle>"))
    with pytest.raises(errors.SourceError, match="rotated_boxes"):
        whole({"name": "voc", "root": str(tmp_path)})


def test_corners_that_are_not_marked_as_such_are_refused(tmp_path):
    corners = [[40, 8, 60, 40], [30, 30, 50, 44], [2, 2, 9, 9]]
    with pytest.raises(errors.SourceError, match="all fit as two corners"):
        whole(one_image(tmp_path, *corners))
    assert boxes(one_image(tmp_path, *corners, info={"bbox_format": "xyxy"})) == {"a.png": corners}


@pytest.mark.parametrize("field", [{"keypoints": [0.1, 0.1, 2]}, {"segmentation": [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]}])
def test_points_in_fractions_beside_a_box_in_pixels_are_refused(tmp_path, field):
    with pytest.raises(errors.LazyDataError, match="rite both alike"):
        boxes(one_image(tmp_path, {"bbox": [1, 1, 9, 9]} | field) | {"masks": "segmentation" in field})


def test_an_export_without_its_annotations_is_not_trained_on(tmp_path):
    with pytest.raises(errors.SourceError, match="images and no annotations"):
        whole(source := one_image(tmp_path))
    assert by_key(dm := whole(source, accept="no_objects"))["a.png"]["boxes"].tolist() == []
    assert len(dm.train_dataloader().dataset) == 1
    assert list(unchanged({"predict": source}).keys("predict")) == ["a.png"]
    with pytest.raises(errors.SourceError, match="no image of train has an object"):
        whole(one_image(tmp_path, [5, 5, 0, 0])).train_dataloader()


def test_an_export_without_its_annotations_is_not_validated_on(tmp_path):
    save_image(tmp_path / "b.png", noise(1, 48, 64))
    sources = {"train": one_image(tmp_path, [1, 1, 9, 9]), "val": coco(tmp_path / "b.json", {"b.png": []})}
    with pytest.raises(errors.SourceError, match="no image of val has an object"):
        unchanged(sources).val_dataloader()


RLE = {"counts": [0, 5, 64 * 48 - 5], "size": [48, 64]}
PAINTED = {"bbox": [0, 0, 1, 5], "iscrowd": 1, "segmentation": RLE, "attributes": {"occluded": False}}
POLYGON = {"bbox": [1, 1, 8, 8], "segmentation": [[1, 1, 9, 1, 9, 9]], "attributes": {"occluded": False}}


def crowds_and_targets(source):
    dm = whole(source)
    return by_key(dm)["a.png"]["iscrowd"].tolist(), len(dm.dataset("train")[0]["boxes"])


def test_a_class_that_was_painted_in_cvat_has_no_crowds(tmp_path):
    source = one_image(tmp_path, PAINTED, PAINTED, POLYGON | {"category_id": 2}, categories=[(1, "nut"), (2, "pin")])
    assert crowds_and_targets(source) == ([0, 0, 0], 3)
    assert whole(source | {"masks": True}).dataset("train")[0]["masks"][:2].sum((1, 2)).tolist() == [5, 5]


def test_cvat_s_masks_among_polygons_may_be_crowds_or_not(tmp_path):
    with pytest.raises(errors.SourceError, match="crowds=false"):
        whole(source := one_image(tmp_path, PAINTED, POLYGON))
    assert crowds_and_targets(source | {"crowds": True}) == ([1, 0], 1)
    assert crowds_and_targets(source | {"crowds": False}) == ([0, 0], 2)
    assert crowds_and_targets(one_image(tmp_path, PAINTED | {"attributes": {}}, POLYGON)) == ([1, 0], 1)


def test_a_file_of_nothing_but_crowds_is_refused(tmp_path):
    with pytest.raises(errors.SourceError, match=r"marks every object as a crowd.*crowds=false"):
        whole(source := one_image(tmp_path, *[{"bbox": [1, 1, 9, 9], "iscrowd": 1}] * 10))
    assert crowds_and_targets(source | {"crowds": False}) == ([0] * 10, 10)


@pytest.mark.parametrize("given", [{}, {"bbox": None}, {"bbox": []}, {"bbox": [0, 0, 0, 0]}])
def test_a_segmentation_without_its_box_gets_the_one_around_it(tmp_path, given):
    shapes = [[[1, 2, 9, 2, 9, 7], [20, 20, 30, 20, 30, 24]], [4, 4, 8, 4, 8, 9], RLE]
    source = one_image(tmp_path, *(given | {"segmentation": shape} for shape in shapes))
    assert boxes(source) == {"a.png": [[1, 2, 30, 24], [4, 4, 8, 9], [0, 0, 1, 5]]}


@pytest.mark.parametrize("shape", [[], [[1, 2, 3]], {"counts": [0, 0], "size": [0, 4]}, RLE | {"counts": "9"}, 5])
def test_an_object_with_no_box_and_no_sound_segmentation_is_refused(tmp_path, shape):
    with pytest.raises(errors.SourceError, match=r"a\.png has .*no bbox"):
        whole(one_image(tmp_path, {"segmentation": shape}))


def test_a_class_without_a_name_is_refused(tmp_path):
    with pytest.raises(errors.SourceError, match="category with no name"):
        whole(one_image(tmp_path, [1, 1, 9, 9], categories=[(1, " ")]))


def test_boxes_in_percent_are_refused_until_their_unit_is_given(tmp_path):
    save_image(tmp_path / "a.png", noise(0, 200, 400))
    triangle = {"segmentation": [[0, 0, 50, 0, 0, 50]], "keypoints": [12.5, 50, 2]}
    written = [[12.5, 25, 25, 50], [50, 62.5, 50, 25], [0, 0, 6.25, 12.5]]
    source = coco(tmp_path / "a.json", {"a.png": [{"bbox": box} | triangle for box in written]}, (400, 200))
    with pytest.raises(errors.SourceError, match="unit=percent"):
        whole(source)
    assert boxes(source | {"unit": "pixels"})["a.png"][0] == [12.5, 25, 37.5, 75]
    sample = by_key(whole(source | {"unit": "percent", "masks": True}))["a.png"]
    assert sample["boxes"].tolist() == [[50, 50, 150, 150], [200, 125, 400, 175], [0, 0, 25, 25]]
    assert sample["keypoints"][0].tolist() == [[50, 100, 2]]
    assert sample["masks"][0].sum() == pytest.approx(200 * 100 / 2, rel=0.01)


def test_keypoints_that_come_after_the_module_are_not_flipped_unswapped(tmp_path):
    source, flip = {"name": "coco", "root": str(tmp_path / "data/a.json")}, Pipeline(train=[A.HorizontalFlip(p=1)])
    options = {"pipeline": flip, "split": {"val": 0, "test": 0}, "storage": "none", "num_workers": 0}
    late, told = LazyDataModule(source, **options), LazyDataModule(source, flip_pairs=[[0, 1]], **options)
    one_image(tmp_path / "data", {"bbox": [4, 4, 16, 16], "keypoints": [5, 5, 2, 9, 9, 2]})
    path, names = tmp_path / "data/a.json", '"name": "nut", "keypoints": ["left_eye", "right_eye"]'
    write(path, path.read_text().replace('"name": "nut"', names))
    with pytest.raises(errors.ConfigError, match=r"flip_pairs=\[\[0, 1\]\]"):
        late.dataset("train")
    assert told.dataset("train")[0][1]["keypoints"].tolist() == [[[54, 9, 2], [58, 5, 2]]]


def test_a_box_to_ignore_is_a_crowd(tmp_path):
    flags = [{"ignore": 0}, {"ignore": "0"}, {"ignore": 1}, {"ignore": True}, {"attributes": {"ignore": "true"}}]
    flags += [{"is_crowd": 0}, {"is_crowd": 1}]
    source = one_image(tmp_path, *({"bbox": [1, 1, 9, 9]} | flag for flag in flags))
    assert by_key(whole(source))["a.png"]["iscrowd"].tolist() == [0, 0, 1, 1, 1, 0, 1]


def test_in_a_mask_of_classes_an_object_to_ignore_gets_the_ignore_index(tmp_path):
    def square(left, **flag):
        return {"bbox": [left, 0, 4, 4], "segmentation": [[left, 0, left + 4, 0, left + 4, 4, left, 4]], **flag}

    source = one_image(tmp_path, square(0), square(8, ignore=1), square(16, iscrowd=1)) | {"masks": "classes"}
    with pytest.raises(errors.SourceError, match=r"Set data\.source\.ignore_index"):
        whole(source)
    assert by_key(whole(source | {"ignore_index": 255}))["a.png"]["mask"][1, 1:20:4].tolist() == [1, 0, 255, 0, 1]


def test_voc_s_objects_keep_every_box_and_their_attributes(tmp_path):
    save_image(tmp_path / "a.png", noise(0, 48, 64))
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format
    turned = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    things = [
        box(2, 2, 12, 12) + box(34, 30, 20, 20),
        box(8, 20, 32, 28) + turned,
        box(1, 1, 5, 5) + "<deleted>1</deleted>",
    ]
    objects = "".join(f"<object><name>nut</name>{thing}</object>" for thing in things)
    write(tmp_path / "a.xml", voc_xml(64, 48, []).replace("</annotation>", f"{objects}</annotation>"))
    assert boxes({"name": "voc", "root": str(tmp_path)}) == {
        "a.png": [[2, 2, 12, 12], [20, 20, 34, 30], [16, 12, 24, 36]]
    }


def on_their_side(root, second):
    """Photos of 48x80 that are stored as 80x48, and one that is stored upside down."""
    save_turned(root / "a.jpg", noise(0, 80, 48), 6)
    save_turned(root / "b.jpg", noise(1, 80, 48), 6)
    save_turned(root / "c.jpg", noise(2, 48, 80), 3)
    return coco(root / "a.json", {"a.jpg": [[4, 6, 16, 24]], "b.jpg": second, "c.jpg": [[0, 0, 8, 8]]}, (80, 48))


UPRIGHT = {"a.jpg": [[4, 6, 20, 30]], "c.jpg": [[0, 0, 8, 8]]}
STORED = {"a.jpg": [[18, 4, 42, 20]], "c.jpg": [[72, 40, 80, 48]]}


def test_one_box_that_fits_only_one_way_decides_for_its_file(tmp_path):
    assert boxes(on_their_side(tmp_path, [[6, 56, 16, 20]])) == UPRIGHT | {"b.jpg": [[6, 56, 22, 76]]}
    assert boxes(on_their_side(tmp_path, [[56, 6, 20, 16]])) == STORED | {"b.jpg": [[26, 56, 42, 76]]}


def test_boxes_that_fit_both_ways_need_drawn_on_and_come_back_as_they_were_drawn(tmp_path):
    with pytest.raises(errors.SourceError, match=r"a\.jpg .* either way.*drawn_on=upright"):
        whole(source := on_their_side(tmp_path / "data", []))
    for drawn_on, expected in (("upright", UPRIGHT), ("stored", STORED)):
        assert boxes(source | {"drawn_on": drawn_on}) == expected | {"b.jpg": []}
        loader = whole(source | {"drawn_on": drawn_on}, as_dict=False).dataloader("train", "eval")
        results = json.loads((predicting.write(tmp_path / drawn_on, loader) / "results.json").read_text())
        assert [result["bbox"] for result in results] == [[4, 6, 16, 24], [0, 0, 8, 8]]


def test_a_second_listing_opens_no_image(tmp_path, settled, monkeypatch):
    source = Coco(on_their_side(tmp_path / "data", [[6, 56, 16, 20]])["root"]).keeping_files_in(tmp_path)
    sizes = source.scan().columns["_size"].tolist()
    monkeypatch.setattr(ImageHeader, "of", None)
    assert source.scan().columns["_size"].tolist() == sizes


@pytest.mark.parametrize("joined", [False, True])
def test_results_have_the_category_ids_of_their_own_file(tmp_path, joined):
    sources = {}
    for number, (split, names) in enumerate({"train": ["bolt", "nut"], "val": ["nut", "bolt"]}.items()):
        save_image(tmp_path / f"data/{split}.png", noise(number, 48, 64))
        annotations = [{"bbox": [1, 1, 9, 9], "category_id": at} for at in (1, 2)]
        sources[split] = coco(
            tmp_path / f"data/{split}.json", {f"{split}.png": annotations}, categories=enumerate(names, 1)
        )
    dm = unchanged(
        sources if joined else {"name": "coco", "root": str(tmp_path / "data")}, as_dict=False, storage="memmap"
    )
    dm.export(tmp_path / "export")
    for module in (dm, unchanged({"name": "exported", "root": tmp_path / "export"}, as_dict=False, pipeline="auto")):
        results = json.loads(
            (predicting.write(tmp_path / "out", module.dataloader("val")) / "results.json").read_text()
        )
        assert [(result["category_name"], result["category_id"]) for result in results] == [("nut", 1), ("bolt", 2)]
        assert module.category_ids == [None, 1, 2]


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "names: []\n"])
def test_an_empty_yaml_file_invents_no_classes(tmp_path, text):
    source = write_yolo(tmp_path, 3)
    write(tmp_path / "data.yaml", text)
    with pytest.raises(errors.SourceError, match=r"data\.yaml names no classes"):
        whole(source)
    assert whole(source | {"classes": list("abc")}).classes == ["background", *"abc"]
