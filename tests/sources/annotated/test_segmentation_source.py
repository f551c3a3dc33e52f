"""Images paired with masks, and what a mask's values come to."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support.annotated import (
    advice,
    by_key,
    logged,
    save_images,
    save_turned,
    stored,
    unchanged,
    whole,
    write,
    write_segmentation,
)
from support.common import module, noise, ready, save_image

from lightning_lazydata import Pipeline, errors
from lightning_lazydata.errors import LazyDataError, SourceError, UnreadableError
from lightning_lazydata.sources import base
from lightning_lazydata.sources.paired.segmentation import Segmentation

STRIPES = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3

IDS = np.repeat(np.arange(40, dtype=np.uint8) % 3, 48).reshape(40, 48)
COLORS = np.array([[0, 0, 0], [255, 0, 0], [0, 128, 64]], np.uint8)


def palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(COLORS.tobytes())
    return image


@pytest.fixture
def one(tmp_path):
    """Makes the config of one photo with this mask."""

    def make(mask, extension="png", **options):
        save_image(tmp_path / "images/a.jpg", noise(0))
        (tmp_path / "masks").mkdir(exist_ok=True)
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(tmp_path / f"masks/a.{extension}")
        return {"name": "segmentation", "root": tmp_path, **options}

    return make


BY_COLOR = {"mask_values": {(0, 0, 0): 0, "#FF0000": 1, "0, 128, 64": 2}}
MASKS = {
    "grey": (IDS, {}, IDS, 3),
    "grey in three channels": (np.dstack([IDS] * 3), {}, IDS, 3),
    "grey with alpha": (np.dstack([IDS, IDS * 0 + 255]), {}, IDS, 3),
    "palette": (palette(IDS), {}, IDS, 3),
    "palette by colour": (palette(IDS), BY_COLOR, IDS, 3),
    "palette GIF": (palette(IDS), {"extension": "gif"}, IDS, 3),
    "16 bits": (IDS * np.uint16(300), {}, IDS * np.int64(300), 601),
    "16 bits mapped": (IDS * np.uint16(30000), {"mask_values": {30000: 1, 60000: 2}}, IDS, 3),
    "float TIFF": (IDS.astype(np.float32), {"extension": "tif"}, IDS, 3),
    "1 bit": (IDS == 1, {}, IDS == 1, 2),
    "1 bit mapped": (IDS == 1, {"mask_values": {255: 1}}, IDS == 1, 2),
    "colour": (COLORS[IDS], BY_COLOR, IDS, 3),
    "colour with alpha": (np.dstack([COLORS[IDS], IDS * 0 + 255]), BY_COLOR, IDS, 3),
    "255 to 1": ((IDS == 1) * np.uint8(255), {"mask_values": {255: 1}}, IDS == 1, 2),
    "merged": (IDS + 1, {"mask_values": {1: 1, 2: 0, "3": 1}}, IDS != 1, 2),
    "ignored": (np.where(IDS == 2, np.uint8(255), IDS), {"ignore_index": 255}, np.where(IDS == 2, 255, IDS), 2),
    "mapped to ignored": (IDS, {"mask_values": {2: -100}, "ignore_index": -100}, np.array([0, 1, -100])[IDS], 2),
}


@pytest.mark.parametrize("kind", MASKS)
def test_each_kind_of_mask_gives_int64_class_ids(one, kind):
    mask, options, expected, classes = MASKS[kind]
    dm = whole(one(mask, **options), storage="memmap")
    torch.testing.assert_close(by_key(dm)["images/a.jpg"]["mask"], torch.tensor(expected, dtype=torch.int64))
    assert dm.num_classes == classes


def test_names_in_the_value_map_are_the_classes(one):
    source = one(COLORS[IDS], mask_values={"#ff0000": "road", "#000000": "sky", "#008040": 255}, ignore_index=255)
    assert whole(source).classes == ["road", "sky"]
    assert np.array_equal(by_key(whole(source))["images/a.jpg"]["mask"], np.array([1, 0, 255])[IDS])
    reordered = whole(source | {"classes": ["sky", "road"]})
    assert np.array_equal(by_key(reordered)["images/a.jpg"]["mask"], np.array([0, 1, 255])[IDS])


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        ((IDS == 1) * np.uint8(255), {}, r"has the value 255.*mask_values=\{255: 1\}.*ignore_index=255"),
        (COLORS[IDS], {}, "colours #000000, #008040, #ff0000; give each a class in data.source.mask_values"),
        (COLORS[IDS], {"mask_values": {"#000000": 0, "#ff0000": 1}}, "has #008040, which data.source.mask_values"),
        (IDS, {"mask_values": {2: 1}}, "has 1, which data.source.mask_values lacks"),
        (IDS, {"classes": ["a", "b"]}, "has 2, but the class ids are 0 to 1"),
        (IDS[:20], {}, "its image is 48x40, but its mask is 48x20"),
        (IDS * 127, {"extension": "jpg", "classes": ["a", "b"]}, "JPEG"),
        (IDS, {"mask_values": {"road": 255}}, "has the key 'road'"),
        (IDS, {"mask_values": {1: 0, "#000000": 1}}, "mixes colours"),
        (IDS, {"mask_values": {1: "raod"}, "classes": ["road"]}, "Did you mean 'road'"),
        (IDS, {"mask_values": {1: 5}, "classes": ["road"]}, "cannot be 5"),
        (IDS, {"mask_suffix": "_gt"}, r"looks for a_gt\.\*.*which has a\.png.*mask_suffix"),
        (IDS, {"masks": "mask"}, "Did you mean 'masks'"),
        (IDS, {"images": "photos"}, "has no folder photos"),
    ],
)
def test_a_mask_that_cannot_be_understood_gets_the_cause_and_the_option(one, mask, options, message):
    with pytest.raises(errors.LazyDataError, match=message):
        whole(one(mask, **options), storage="memmap")


@pytest.mark.parametrize(
    ("image", "mask", "options"),
    [
        ("images/{}.jpg", "masks/{}.png", {}),
        ("images/{}.jpg", "labels/{}_mask.png", {"masks": "labels", "mask_suffix": "_mask"}),
        ("{}.png", "{}_mask.png", {"images": ".", "masks": ".", "mask_suffix": "_mask"}),
        ("{}_img.png", "{}.png", {"images": ".", "masks": ".", "image_suffix": "_img"}),
        ("{}.png", "masks/{}.png", {"images": "."}),
        ("images/training/{}.jpg", "masks/training/{}.png", {}),
        ("train/images/{}.jpg", "train/masks/{}.png", {}),
        (
            "left/train/{}_left.png",
            "fine/train/{}_ids.png",
            {"images": "left\\{split}", "masks": "fine/{split}", "image_suffix": "_left", "mask_suffix": "_ids"},
        ),
    ],
)
def test_images_and_masks_are_paired_by_relative_name(tmp_path, image, mask, options):
    names = ["north/a.1", "north/a.2", "south/a.1"]
    for number, name in enumerate(names):
        save_image(tmp_path / "data" / image.format(name), noise(number))
        save_image(tmp_path / "data" / mask.format(name), IDS * 0 + number)
    samples = by_key(whole({"name": "segmentation", "root": tmp_path / "data", **options}))
    assert {key: int(sample["mask"].max()) for key, sample in samples.items()} == {
        image.format(name): number for number, name in enumerate(names)
    }


def test_a_missing_or_damaged_mask_is_named_and_can_be_skipped(tmp_path):
    source = write_segmentation(tmp_path / "data", 5) | {"classes": None}
    (tmp_path / "data/masks/002.png").unlink()
    write(tmp_path / "data/masks/003.png", "<html>")
    message = r"(?s)images/002\.png: its mask masks/002\.png does not exist.*003\.png: its mask: not in an image"
    with pytest.raises(errors.UnreadableError, match=message):
        whole(source, storage="memmap")
    with logged("leaving out"):
        assert len(whole(source, on_error="skip").keys("train")) == 3


def test_a_test_folder_without_masks_is_served_as_bare_images(tmp_path):
    write_segmentation(tmp_path / "data/train", 6)
    save_image(tmp_path / "data/test/images/x.png", noise(0))
    dm = ready({"name": "segmentation", "root": tmp_path / "data"}, pipeline=Pipeline.preset("segmentation", size=16))
    assert next(iter(dm.predict_dataloader())).shape == (1, 3, 16, 16)
    assert next(iter(dm.train_dataloader()))[1].shape == (5, 16, 16)


def test_the_default_preset_never_blends_class_ids(one):
    dm = ready(one(IDS * 50), pipeline="auto")
    for _ in range(5):
        ((images, masks),) = dm.train_dataloader()
        assert (images.shape, masks.shape, masks.dtype) == ((1, 3, 256, 256), (1, 256, 256), torch.int64)
        assert masks.unique().tolist() == [0, 50, 100]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_masks_agree_with_rotated_photos(tmp_path, orientation):
    scene = np.zeros((40, 48), np.uint8)
    scene[4:12, 8:28] = 1
    for name in ("upright", "tagged", "stored"):
        for extension in ("jpg", "png", "tif", "webp"):
            if name == "stored" and orientation < 5:
                continue
            save_turned(tmp_path / f"images/{name}_{extension}.{extension}", scene * 255, orientation)
            path = tmp_path / f"masks/{name}_{extension}.png"
            if name == "tagged":
                save_turned(path, scene, orientation)
            else:
                save_image(path, stored(scene, orientation if name == "stored" else 1))
    for key, sample in by_key(whole({"name": "segmentation", "root": tmp_path})).items():
        assert np.array_equal(sample["mask"], scene), key
        assert np.array_equal(sample["image"][0] > 127, scene), key


def test_an_edited_mask_or_value_map_is_noticed_and_renamed_classes_redo_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(base, "SETTLED_NS", 0)
    source = write_segmentation(tmp_path / "data", 40)
    whole(source, storage="memmap")
    save_image(tmp_path / "data/masks/000.png", IDS)
    assert np.array_equal(whole(source, storage="memmap").dataset("train")[0]["mask"], IDS)
    assert any("reusing 39 samples; 1 changed" in message for message in caplog.messages)
    whole(source | {"classes": list("wxyz")}, storage="memmap")
    assert "reusing 40 samples" in caplog.messages
    swapped = whole(source | {"mask_values": {0: 2, 2: 0}}, storage="memmap")
    assert np.array_equal(swapped.dataset("train")[0]["mask"], 2 - IDS)


def test_camvid_has_its_own_splits_and_each_file_s_pixels(real_data):
    root = real_data / "camvid"
    source = {"name": "segmentation", "root": root, "images": "{split}", "masks": "{split}annot"}
    assert (module(source).num_classes, module(source | {"ignore_index": 11}).num_classes) == (12, 11)
    dm = unchanged(source)
    for split, count in (("train", 12), ("val", 4), ("test", 4)):
        samples = by_key(dm, split)
        assert len(samples) == count
        for key, sample in samples.items():
            assert np.array_equal(sample["image"].permute(1, 2, 0), Image.open(root / key))
            assert np.array_equal(sample["mask"], Image.open(root / key.replace("/", "annot/")))


@pytest.mark.parametrize("options", [{}, {"mask_values": {255: 1}}, {"mask_values": {255: 1}, "classes": ["a", "b"]}])
def test_soft_edged_masks_are_refused_with_the_setting_that_thresholds_them(tmp_path, options):
    mask = cv2.GaussianBlur(cv2.circle(np.zeros((20, 40), np.uint8), (20, 10), 7, 255, -1), (5, 5), 0)
    save_image(save_images(tmp_path, "images/a.png") / "masks/a.png", mask)
    with pytest.raises((SourceError, UnreadableError), match="soft edges") as error:
        whole(Segmentation(tmp_path, **options), storage="memmap")
    dm = whole(Segmentation(tmp_path, **advice(error.value, "mask_values")))
    assert dm.num_classes == 2 and np.array_equal(dm.dataset("train")[0]["mask"], mask >= 128)


def test_regions_of_high_ids_are_no_soft_edges(tmp_path):
    mask = np.repeat(np.uint8([0, 100, 150, 200, 255]), 8)[None].repeat(20, 0)
    save_image(save_images(tmp_path, "images/a.png") / "masks/a.png", mask)
    assert len(Segmentation(tmp_path, ignore_index=255).scan().classes) == 201


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_a_mask_with_three_16_bit_channels_keeps_its_ids(tmp_path, extension):
    save_image(tmp_path / "images/a.png", noise(0, 6, 8))
    write(tmp_path / f"masks/a.{extension}", cv2.imencode(f".{extension}", np.dstack([STRIPES] * 3).astype("u2"))[1])
    assert (
        by_key(whole({"name": "segmentation", "root": tmp_path}))["images/a.png"]["mask"].tolist() == STRIPES.tolist()
    )


@pytest.mark.parametrize("colours", [1, 3])
def test_a_mask_that_is_drawn_in_transparency_is_refused(tmp_path, colours):
    save_image(tmp_path / "images/a.png", noise(0, 6, 8))
    save_image(tmp_path / "masks/a.png", np.dstack([STRIPES * 0] * colours + [STRIPES * 127]))
    with pytest.raises(LazyDataError, match="only its transparency varies"):
        Segmentation(tmp_path).scan()


def test_a_test_folder_needs_no_masks_where_they_lie_beside_the_images(tmp_path):
    for name in ("train/a.png", "train/a_mask.png", "test/b.png"):
        save_image(tmp_path / name, STRIPES)
    index = Segmentation(tmp_path, images="{split}", masks="{split}", mask_suffix="_mask").scan()
    assert list(index.columns["_mask"]) == ["train/a_mask.png", ""]
