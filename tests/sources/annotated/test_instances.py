"""The masks, poses and ids of COCO and YOLO."""

import json
import sys

import albumentations as A
import numpy as np
import pytest
import torch
from pycocotools import mask as mask_api
from pycocotools.coco import COCO
from support.annotated import box_around, by_key, save_turned, stored, unchanged, whole, write, write_voc
from support.common import assert_same, module, noise, save_image

from lightning_lazydata import Pipeline, errors
from lightning_lazydata.errors import SourceError
from lightning_lazydata.sources import Coco, Yolo, base
from lightning_lazydata.sources.registry import parse_source

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

# An L, which no flip or turn leaves as it is.
OUTLINE = [8, 4, 28, 4, 28, 12, 14, 12, 14, 30, 8, 30]
SHAPE = np.zeros((40, 48), np.uint8)
SHAPE[4:12, 8:28] = SHAPE[4:30, 8:14] = 1


def compressed(mask):
    rle = mask_api.encode(np.asfortranarray(mask))
    return rle | {"counts": rle["counts"].decode()}


def uncompressed(mask):
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def thing(segmentation, bbox=(8, 4, 20, 26), **more):
    return {"category_id": 7, "bbox": bbox, "segmentation": segmentation, **more}


def coco(root, things, categories=({"id": 7, "name": "ell"},), sizes=None, name="annotations.json", **dumps):
    """Writes a COCO file, and the images that are not there yet. `things` has each image's annotations."""
    content = {"images": [], "annotations": [], "categories": categories}
    for number, (file, own) in enumerate(things.items()):
        if not (root / "images" / file).exists():
            save_image(root / "images" / file, np.dstack([255 * SHAPE, noise(list(file.encode()))[..., :2]]))
        height, width = (sizes or {}).get(file, SHAPE.shape)
        content["images"].append({"id": 50 + number, "file_name": file, "width": width, "height": height})
        content["annotations"] += [{"image_id": 50 + number, **one} for one in own]
    write(root / name, json.dumps(content, **dumps))
    return {"name": "coco", "root": root, "masks": True}


def yolo(root, lines, settings=""):
    for stem, text in lines.items():
        if not (root / f"images/{stem}.png").exists():
            save_image(root / f"images/{stem}.png", noise(list(stem.encode())))
        write(root / f"labels/{stem}.txt", text)
    write(root / "data.yaml", f"names: [ell, bar]\n{settings}")
    return {"name": "yolo", "root": root}


def yolo_polygon(outline, kind=0, size=(48, 40)):
    return f"{kind} {' '.join(map(str, (np.reshape(outline, (-1, 2)) / size).ravel()))}\n"


def masks_of(dm):
    return [sample["masks"].numpy() for sample in by_key(dm).values()]


def test_real_masks_are_those_of_pycocotools(real_data):
    dm, crowds = unchanged({"name": "coco", "root": real_data / "coco", "masks": True}, storage="memmap"), 0
    for split in ("train", "val"):
        api = COCO(real_data / f"coco/annotations/instances_{split}2017.json")
        for sample in by_key(dm, split).values():
            own = api.imgToAnns[sample["image_id"]]
            assert sample["masks"].shape == (len(own), *sample["image"].shape[1:])
            assert all(np.array_equal(m, api.annToMask(a)) for m, a in zip(sample["masks"], own, strict=True))
            crowds += sample["iscrowd"].sum()
    assert crowds


@pytest.mark.parametrize("dumps", [{}, {"indent": 2}], ids=["plain", "indented"])
def test_every_form_of_a_segmentation_gives_its_mask(tmp_path, dumps):
    halves = [[8, 4, 28, 4, 28, 12, 8, 12], [8, 4, 14, 4, 14, 30, 8, 30]]
    forms = [[OUTLINE], OUTLINE, halves, [[1, 1, 9, 9], [], OUTLINE], compressed(SHAPE), uncompressed(SHAPE)]
    source = coco(tmp_path, {"a.png": [thing(form, area=float("nan")) for form in forms], "b.png": []}, **dumps)
    file = tmp_path / "annotations.json"
    write(file, "\ufeff" + file.read_text().replace("\n", "\r\n"))
    full, empty = masks_of(whole(source))
    assert full.dtype == np.uint8 and np.array_equal(full, [SHAPE] * len(forms))
    assert empty.shape == (0, 40, 48)


def test_masks_stay_with_their_boxes_when_others_are_dropped_or_have_none(tmp_path):
    other, bare = [[0, 0, 9, 0, 9, 9]], {"category_id": 7, "bbox": [1, 1, 5, 5]}
    things = [thing(other, (1, 1, 0, 5)), bare, thing(other, category_id=2), thing([[]]), thing(None), thing([OUTLINE])]
    source = coco(tmp_path, {"a.png": things}, [{"id": 2, "name": "left out"}, {"id": 7, "name": "ell"}])
    with pytest.raises(SourceError, match=r"3 annotations with a box and no segmentation, in images/a\.png"):
        whole(source := source | {"classes": {"ell": "ell", "*": None}})
    (masks,) = masks_of(whole(source, accept="missing_segmentation"))
    assert np.array_equal(masks, [0 * SHAPE] * 3 + [SHAPE])


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([OUTLINE[:-1]], "not lists of x, y"),
        ([[8, 4], [28, 4], [28, 12]], "not lists of x, y"),
        ([[8, 4, 1e12, 4, 28, 12]], "far outside its image of 48x40"),
        ([[8, 4, None, 4, 28, 12]], "neither polygons nor an RLE"),
        ("masks/1.png", "neither polygons nor an RLE"),
        (compressed(SHAPE.T), r"size \[48, 40\], but"),
        ({"size": [40, 48], "counts": [5, 5]}, "do not add up to 48x40"),
        (compressed(SHAPE[:, :40]) | {"size": [40, 48]}, "do not add up"),
        (compressed(np.tile(SHAPE, 2)) | {"size": [40, 48]}, "do not add up"),
        ({"size": [40, 48], "counts": str(compressed(SHAPE)["counts"].encode())}, "damaged"),
    ],
)
def test_a_damaged_segmentation_names_its_image_and_cause(tmp_path, segmentation, message):
    source = coco(tmp_path, {"a.png": [thing([OUTLINE])], "b.png": [thing(segmentation)]})
    with pytest.raises(errors.UnreadableError, match=rf"images/b\.png: .*{message}"):
        by_key(whole(source))


def test_masks_that_cannot_be_had_are_refused(tmp_path, monkeypatch):
    with pytest.raises(errors.SourceError, match="has only boxes"):
        whole(coco(tmp_path / "a", {"a.png": [thing([])]}))
    with pytest.raises(errors.SourceError, match="image_id 50 has NaN"):
        whole(coco(tmp_path / "a", {"a.png": [thing([[*OUTLINE, 1, float("nan")]])]}))
    source = coco(tmp_path / "a", {"a.png": [thing([OUTLINE])]})
    with pytest.raises(errors.SourceError, match=r"data\.source\.1 has no masks"):
        whole([source, write_voc(tmp_path / "b", 2)])
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    with pytest.raises(errors.MissingExtraError, match=r"\[coco\].*pip install pycocotools"):
        module(source)
    assert "masks" not in whole(source | {"masks": False}).dataset("train")[0]


def test_masks_agree_with_rotated_photos(tmp_path):
    things, sizes = {}, {}
    for orientation in range(1, 9):
        for drawn in {1, orientation} if orientation > 4 else [orientation]:
            save_turned(tmp_path / "images" / (file := f"{orientation}_{drawn}.jpg"), 255 * SHAPE, orientation)
            mask = stored(SHAPE, drawn)
            x0, y0, x1, y1 = box_around(mask)
            things[file], sizes[file] = [thing(compressed(mask), (x0, y0, x1 - x0, y1 - y0))], mask.shape
    samples = by_key(whole(coco(tmp_path, things, sizes=sizes) | {"drawn_on": "stored"})).values()
    assert len(samples) == 12
    assert all(np.array_equal(s["masks"], [SHAPE]) and np.array_equal(s["image"][0] > 127, SHAPE) for s in samples)


def test_masks_fit_a_jpeg_that_is_large_enough_to_be_decoded_at_a_reduced_size(tmp_path):
    save_image(tmp_path / "images/a.jpg", np.kron(255 * SHAPE, np.ones((40, 40), np.uint8)))
    things = [thing([[40 * value for value in OUTLINE]], (320, 160, 800, 1040))]
    source = coco(tmp_path, {"a.jpg": things}, sizes={"a.jpg": (1600, 1920)})
    (sample,) = by_key(whole(source, pipeline=Pipeline.preset("detection", size=48))).values()
    assert np.array_equal(sample["masks"], [SHAPE]) and np.array_equal(sample["image"][0] > 0.5, SHAPE)


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_a_changed_segmentation_redoes_its_image_only_though_its_box_is_the_same(tmp_path, kind, caplog, monkeypatch):
    def prepared(first, **dumps):
        outlines = {f"{number:02d}": OUTLINE if number else first for number in range(30)}
        if kind == "coco":
            source = coco(tmp_path / "data", {f"{n}.png": [thing([o])] for n, o in outlines.items()}, **dumps)
        else:
            source = yolo(tmp_path / "data", {n: yolo_polygon(o) for n, o in outlines.items()})
        caplog.clear()
        return whole(source | {"masks": True}, storage="memmap")

    monkeypatch.setattr(base, "SETTLED_NS", 0)
    prepared(OUTLINE)
    prepared(OUTLINE, indent=1)
    assert "reusing 30 samples" in caplog.messages
    first, *others = masks_of(prepared([8, 4, 28, 4, 28, 30, 8, 30]))
    assert "reusing 29 samples; 1 changed" in caplog.text
    assert first.sum() == 20 * 26 and np.array_equal(others, [[SHAPE]] * 29)


def test_the_index_does_not_grow_with_the_polygons_and_a_file_that_changes_under_it_is_named(tmp_path):
    live = whole(coco(tmp_path, {"a.png": [thing([OUTLINE])]}))
    before = Coco(tmp_path, masks=True).scan().nbytes
    coco(tmp_path, {"a.png": [thing([OUTLINE * 1001])]})
    assert Coco(tmp_path, masks=True).scan().nbytes == before
    with pytest.raises(errors.UnreadableError, match=r"annotations\.json has changed since"):
        by_key(live)


def test_masks_are_cut_into_patches_and_exported(tmp_path, monkeypatch):
    source = coco(tmp_path / "data", {"a.png": [thing([OUTLINE])], "b.png": [thing(compressed(SHAPE))]})
    options = {"patches": 16, "pipeline": Pipeline(train=[A.HorizontalFlip()], normalize=None), "seed": 1}
    dm = whole(source, storage="memmap", **options)
    batches = list(dm.train_dataloader())
    windows = [pair for batch in batches for pair in zip(batch["image"], batch["masks"], strict=True)]
    assert {len(masks) for _, masks in windows} == {0, 1}
    assert all(torch.equal(masks.any(0).bool(), image[0] > 0) for image, masks in windows)
    whole(source).export(tmp_path / "export")
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    exported = unchanged({"name": "exported", "root": tmp_path / "export"}, **options)
    assert_same(list(exported.train_dataloader()), batches)


@pytest.mark.parametrize(
    "polygons",
    [[[1, 1, 40, 30] * 100_001], [[-400, 1, 400, 30] * 2000], [[1, 1, 9, 1, 9, 9]] * 10_001],
    ids=["points", "outline", "parts"],
)
def test_a_segmentation_that_would_exhaust_pycocotools_is_refused(tmp_path, polygons):
    with pytest.raises(errors.UnreadableError, match=r"a\.png.*over the limit"):
        masks_of(whole(coco(tmp_path, {"a.png": [thing(polygons)]})))


def test_yolo_polygons_give_masks_and_its_boxes_empty_ones(tmp_path):
    lines = {"a": f"# two\r\n1 .5 .5 .2 .2\r\n\r\n{yolo_polygon(OUTLINE)}", "b": ""}
    with pytest.raises(SourceError, match="1 annotation with a box and no segmentation"):
        whole(source := yolo(tmp_path, lines) | {"masks": True})
    full, empty = masks_of(whole(source, accept="missing_segmentation"))
    assert np.array_equal(full, [0 * SHAPE, SHAPE]) and empty.shape == (0, 40, 48)


@pytest.mark.parametrize(
    ("width", "points", "visibility"), [(3, ".25 .5 2 .5 .25 1 .1 .1 0 1.2 .5 2", 1), (2, ".25 .5 .5 .25 0 0 -1 -1", 2)]
)
def test_yolo_poses_are_read_and_flipped_by_flip_idx(tmp_path, width, points, visibility):
    lines = {"a": f"0 .5 .5 .8 .8 {points}\n1 .5 .5 .2 .2\n"}
    source = yolo(tmp_path, lines, f"kpt_shape: [4, {width}]\nflip_idx: [0, 2, 1, 3]")
    absent = [0, 0, 0]
    sample = whole(source).dataset("train")[0]
    assert sample["keypoints"].tolist() == [[[12, 20, 2], [24, 10, visibility], absent, absent], [absent] * 4]
    flipped = whole(source, pipeline=Pipeline(train=[A.HorizontalFlip(p=1)]), flip_pairs="auto").dataset("train")[0]
    assert flipped["keypoints"][0].tolist() == [[35, 20, 2], absent, [23, 10, visibility], absent]
    assert (Yolo(tmp_path).preset, Yolo(tmp_path, line_format="box").preset) == ("keypoints", "detection")
    assert "keypoints" not in whole(source | {"line_format": "box"}).dataset("train")[0]


@pytest.mark.parametrize(
    ("points", "settings", "message"),
    [
        (".1 .1 2", "kpt_shape: [2, 3]\nflip_idx: [1, 0]", r"a\.txt, line 1.*2 keypoints of 3 numbers"),
        ("12 20 2", "kpt_shape: [1, 3]\nflip_idx: [0]", "in fractions of the image"),
        (".1 .1 2", "kpt_shape: 1", "kpt_shape must be"),
        ("", "kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]", "flip_idx must give each of the 3"),
        ("", "kpt_shape: [3, 3]\nflip_idx: [1, 0]", "flip_idx must give each of the 3"),
        ("", "kpt_shape: [3, 3]", "names no left and right"),
    ],
)
def test_a_bad_pose_gets_its_cause(tmp_path, points, settings, message):
    with pytest.raises(errors.LazyDataError, match=message):
        whole(yolo(tmp_path, {"a": f"0 .5 .5 .8 .8 {points}"}, settings), flip_pairs="auto")


def with_keypoint_names(root, *skeletons):
    coco(root, {}, [{"id": n, "name": str(n), "keypoints": names} for n, names in enumerate(skeletons)])
    return Coco(root)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "pair",
    [
        *("left_eye right_eye", "eye-left eye-right", "LeftEye RightEye", "LEFT_EYE right_eye", "leftleg rightleg"),
        *("L_Elbow R_Elbow", "LHeel RHeel", "lelb relb", "heel.l heel.r", "frontLPaw frontRPaw", "LF_paw RF_paw"),
        "left_eye_right_corner right_eye_left_corner",
    ],
)
def test_left_and_right_keypoints_are_found_by_name(tmp_path, pair):
    left, right = pair.split()
    assert with_keypoint_names(tmp_path, ["tail", right, "collar", left, "upright"], []).flip_pairs() == [(1, 3)]


def test_keypoint_names_that_leave_doubt_are_reported(tmp_path):
    assert with_keypoint_names(tmp_path, ["nose", 1, 2]).flip_pairs() is None
    with pytest.raises(errors.ConfigError, match=r"'left_ear' has no partner.*flip_pairs.*\[\[0, 1\]\]"):
        with_keypoint_names(tmp_path, ["l_eye", "r_eye", "left_ear", "rigth_ear"]).flip_pairs()
    with pytest.raises(errors.ConfigError, match="different positions"):
        with_keypoint_names(tmp_path, ["l", "r", "nose"], ["nose", "l", "r"]).flip_pairs()
    parts = [with_keypoint_names(tmp_path / name, list(name)) for name in ("abc", "lrn", "nlr")]
    assert parse_source(parts[:2])[0].flip_pairs() == [(0, 1)]
    with pytest.raises(errors.SourceError, match="differ in their left and right"):
        parse_source(parts)[0].flip_pairs()


def prepared_index(source, **arguments):
    return unchanged(source, storage="memmap", **arguments).module_state.prepared().samples.index


def test_coco_s_own_ids_are_kept_through_the_cache_a_join_and_an_export(tmp_path):
    ant, bee, cow = ({"id": number, "name": name} for number, name in ((7, "ant"), (20, "bee"), ("c", "cow")))
    first = coco(tmp_path / "a", {"a.png": [thing([OUTLINE])], "b.png": []}, [bee, ant, cow])
    second = coco(tmp_path / "b", {"c.png": [thing([OUTLINE])]}, [ant, bee | {"id": 21}])
    index = prepared_index({"train": first, "val": second})
    assert index.columns["_image_id"].tolist() == [50, 51, 50]
    assert dict(index.meta.categories) == {"background": None, "ant": 7, "cow": "c", "bee": 20}
    assert prepared_index(first | {"classes": {"ant": "insect", "bee": "insect", "cow": "ox"}}).meta.category_ids == (
        (None, None, "c")
    )
    voc = write_voc(tmp_path / "c", 1)
    assert prepared_index(voc).meta.category_ids == ()
    assert prepared_index([first | {"masks": False}, voc]).columns["_image_id"].tolist() == [50, 51, -1]

    file = tmp_path / "a/annotations.json"
    write(file, file.read_text().replace(": 50", ': "x"').replace(": 51", ': "y"'))
    whole(first).export(tmp_path / "export")
    classes = ["background", "bee", "yak", "cow", "ant"]
    index = prepared_index({"name": "exported", "root": tmp_path / "export", "classes": classes})
    assert (list(index.columns["_image_id"]), index.meta.category_ids) == (["x", "y"], (None, 20, None, "c", 7))
