"""Masks, depth and flow as data sets publish them."""

import struct

import albumentations as A
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.annotated import by_key, whole, write
from support.common import noise, save_image

from lightning_lazydata import Pipeline, errors


def square(value=255, dtype=np.uint8):
    mask = np.zeros((40, 48), dtype)
    mask[8:13, 8:13] = value
    return mask


def photos(root, *names):
    for number, name in enumerate(names):
        save_image(root / name, noise(number, 40, 48))


def sums(source, field="mask", split="train"):
    return {key: int(sample[field].sum()) for key, sample in by_key(whole(source), split).items()}


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("dent/t{}.jpg", "dent/t{}.png"),
        ("benign/benign ({}).png", "benign/benign ({})_mask.png"),
        ("street/006{}.png", "street/006{}_L.png"),
        ("street/t{}.png", "street/t{}_L.png"),
        ("covid/images/c-{}.png", "covid/masks/c-{}.png"),
        ("photos/img_{}.jpg", "ground_truth/mask_{}.jpg"),
        ("leftImg8bit/a_00{}_leftImg8bit.png", "gtFine/a_00{}_gtFine_color.png"),
    ],
)
def test_masks_among_class_folders_are_refused(tmp_path, photo, mask):
    photos(tmp_path, *map(photo.format, range(3)), "sound/a.jpg")
    assert len(whole(str(tmp_path)).keys()) == 4
    for number in range(3):
        save_image(tmp_path / mask.format(number), np.roll(square(), number))
    with pytest.raises(errors.SourceError, match="data/source=segmentation"):
        whole(str(tmp_path))


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_masks_are_found_by_their_pixels_where_no_name_tells(tmp_path, extension):
    photos(tmp_path, *(f"x/{number}.{extension}" for number in range(20)))
    for number in range(20):
        save_image(tmp_path / f"y/{number}.{extension}", square(0) + np.uint8(number))
    assert whole(str(tmp_path)).classes == ["x", "y"]
    for number in range(20):
        save_image(tmp_path / f"y/{number}.{extension}", np.roll(square(1), number))
    with pytest.raises(errors.SourceError, match=rf"y/(\d+)\.{extension} looks like the mask of x/\1\."):
        whole(str(tmp_path))
    photos(tmp_path, "x/preview.jpg")
    with pytest.raises(errors.SourceError, match="looks like the mask of x/"):
        whole(str(tmp_path))


def test_masks_of_another_size_than_their_photos_are_refused_too(tmp_path):
    for number in range(3):
        save_image(tmp_path / f"covid/images/{number}.png", noise(number, 50, 50))
        save_image(tmp_path / f"covid/masks/{number}.png", np.roll(square(), number))
    photos(tmp_path, "normal/images/9.png")
    with pytest.raises(errors.SourceError, match="data/source=segmentation"):
        whole(str(tmp_path))


def test_photos_in_two_formats_and_classes_named_mask_are_no_masks(tmp_path):
    photos(tmp_path, *(f"{name}/{n}.{kind}" for name in ("mask", "bare") for n in range(3) for kind in ("jpg", "png")))
    assert len(whole(str(tmp_path)).keys()) == 12


def test_a_suffix_may_be_an_extension(tmp_path):
    photos(tmp_path, "dent/a.jpg")
    save_image(tmp_path / "dent/a.png", square(1))
    source = {"name": "segmentation", "root": str(tmp_path), "images": ".", "masks": ".", "mask_suffix": ".png"}
    assert sums(source) == {"dent/a.jpg": 25}


def test_parts_with_no_defect_have_an_empty_mask_if_a_setting_says_so(tmp_path):
    photos(tmp_path, "train/good/0.png", "test/good/0.png", "test/chip/0.png")
    save_image(tmp_path / "ground_truth/chip/0_mask.png", square())
    source = {"name": "segmentation", "root": str(tmp_path), "masks": "ground_truth", "mask_values": {255: 1}}
    with pytest.raises(errors.UnreadableError, match="missing_masks=empty"):
        sums(source | {"images": "test", "mask_suffix": "_mask"})
    source |= {"images": "{split}", "missing_masks": "empty"}
    with pytest.raises(errors.MissingFileError, match="No image"):
        sums(source)
    assert sums(source | {"mask_suffix": "_mask"}) == {"train/good/0.png": 0}
    assert sums(source | {"mask_suffix": "_mask", "images": "test"}) == {"test/chip/0.png": 25, "test/good/0.png": 0}


def test_the_advice_for_cityscapes_names_its_file_of_class_ids(tmp_path):
    photos(
        tmp_path, "images/a_leftImg8bit.png", *(f"masks/a_gtFine_{x}.png" for x in ("color", "instanceIds", "labelIds"))
    )
    with pytest.raises(errors.MissingFileError, match="mask_suffix='gtFine_labelIds'"):
        whole({"name": "segmentation", "root": str(tmp_path)})


def with_masks(root, count=1):
    photos(root, *(f"images/{number}.png" for number in range(count)))
    (root / "masks").mkdir()
    return {"name": "segmentation", "root": str(root)}


def test_masks_whose_palettes_disagree_are_refused_with_their_colours(tmp_path):
    source = with_masks(tmp_path, 2)
    for number, (ids, palette) in enumerate([(square(1), [0, 0, 0, 200, 0, 0]), (1 - square(1), [200, 0, 0, 0, 0, 0])]):
        (mask := Image.fromarray(ids)).putpalette(palette)
        mask.save(tmp_path / f"masks/{number}.png")
    with pytest.raises(errors.SourceError, match=r"mask_values=\{'#000000': 0, '#c80000': 1\}"):
        whole(source)
    assert list(sums(source | {"mask_values": {"#000000": 0, "#c80000": 1}}).values()) == [25, 25]


def test_one_mask_among_many_with_another_palette_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lazydata.state.checks.survey._SAMPLES", 3)
    source = with_masks(tmp_path, 8)
    for odd in range(8):
        for number in range(8):
            (mask := Image.fromarray(square(1))).putpalette(
                [0, 0, 0, 0, 200, 0] if number == odd else [0, 0, 0, 200, 0, 0]
            )
            mask.save(tmp_path / f"masks/{number}.png")
        with pytest.raises(errors.LazyDataError, match=r"palette.* disagree on #(00c800|c80000) or its id, 1"):
            sums(source)
    assert len(by_key(whole(source, accept="mask_palettes"))) == 8


def test_two_colours_of_a_palette_may_be_merged_into_one_class(tmp_path):
    source = with_masks(tmp_path, 2)
    for number in range(2):
        (mask := Image.fromarray(square(1 + number))).putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
        mask.save(tmp_path / f"masks/{number}.png")
    assert list(sums(source | {"mask_values": {1: 1, 2: 1}}).values()) == [25, 25]


@pytest.mark.parametrize("extension", ["jpg", "webp"])
@pytest.mark.parametrize("classes", [None, list("abcdefgh")])
def test_ids_in_a_lossy_format_are_refused(tmp_path, extension, classes):
    source = with_masks(tmp_path)
    save_image(tmp_path / f"masks/0.{extension}", square(3))
    with pytest.raises(errors.LazyDataError, match="lossy format"):
        sums(source | {"classes": classes})


def test_a_black_and_white_jpeg_is_thresholded_by_ranges(tmp_path):
    source = with_masks(tmp_path)
    save_image(tmp_path / "masks/0.jpg", square())
    assert sums(source | {"mask_values": {"0-127": 0, "128-255": 1}}) == {"images/0.png": 25}


@pytest.mark.parametrize(("nodata", "dtype"), [(9, np.uint8), (-9999, np.int16), (np.nan, np.float32)])
def test_a_mask_s_nodata_is_ignored(tmp_path, nodata, dtype):
    source = with_masks(tmp_path)
    tifffile.imwrite(tmp_path / "masks/0.tif", square(nodata, dtype), extratags=[(42113, "s", 0, str(nodata))])
    with pytest.raises(errors.SourceError, match=r"as no data; set data\.source\.ignore_index"):
        whole(source)
    assert sums(source | {"ignore_index": 255}) == {"images/0.png": 25 * 255}


def test_a_file_with_a_band_for_each_class_gives_planes(tmp_path):
    source = with_masks(tmp_path) | {"overlap": "planes"}
    np.save(tmp_path / "masks/0.npy", np.stack([square(1), square(1), square(0), np.ones_like(square()), square(1)]))
    assert by_key(dm := whole(source))["images/0.png"]["target"].sum((1, 2)).tolist() == [25, 25, 0, 40 * 48, 25]
    assert dm.num_classes == 5


def with_targets(root, count=1):
    photos(root, *(f"images/{number}.png" for number in range(count)))
    (root / "targets").mkdir()
    return {"name": "pairs", "root": str(root)}


@pytest.mark.parametrize("count", [2, 40])
def test_maps_that_differ_in_bit_depth_are_refused(tmp_path, count):
    source = with_targets(tmp_path, count)
    for number in range(count):
        save_image(tmp_path / f"targets/{number}.png", square(99, np.uint16 if number else np.uint8))
    with pytest.raises(errors.LazyDataError, match=r"8 bits.*different things|different things.*8 bits"):
        whole(source, storage="memmap")


def test_maps_of_two_sources_that_differ_in_bit_depth_are_refused(tmp_path):
    sources = {split: with_targets(tmp_path / split) for split in ("train", "test")}
    save_image(tmp_path / "train/targets/0.png", square(99))
    save_image(tmp_path / "test/targets/0.png", square(4000, np.uint16))
    with pytest.raises(errors.SourceError, match="differ in their bit depth"):
        whole(sources)


def test_a_larger_target_loses_the_pixels_that_its_scale_leaves_over(tmp_path):
    source = with_targets(tmp_path)
    save_image(tmp_path / "targets/0.png", large := noise(5, 122, 145))
    target = by_key(whole(source, storage="memmap"))["images/0.png"]["target"]
    np.testing.assert_allclose(target.permute(1, 2, 0) * 255, large[:120, :144], atol=1e-3)
    save_image(tmp_path / "targets/0.png", noise(5, 122, 147))
    with pytest.raises(errors.UnreadableError, match="122x147"):
        whole(source, storage="memmap")


def save_dense(path, values):
    height, width, channels = values.shape
    if path.suffix in (".flo", ".dpt"):
        write(path, b"PIEH" + struct.pack("<ii", width, height) + values.tobytes())
    elif path.suffix == ".pfm":
        padded = np.pad(values, [(0, 0), (0, 0), (0, channels - 1)])
        write(path, b"P%b\n%d %d\n-1.0\n" % (b"fF"[channels - 1 : channels], width, height) + padded[::-1].tobytes())
    elif path.suffix == ".npy":
        np.save(path, values)
    elif channels == 1:
        cv2.imwrite(str(path), values.astype(np.uint16))
    else:
        cv2.imwrite(str(path), np.dstack([np.ones((height, width)), values[:, :, ::-1] * 64 + 2**15]).astype(np.uint16))


@pytest.mark.parametrize(
    ("kind", "extension"),
    [("flow", e) for e in ("flo", "pfm", "npy", "png")] + [("depth", e) for e in ("dpt", "pfm", "npy", "png")],
)
def test_depth_and_flow_are_read_from_their_usual_files(tmp_path, kind, extension):
    pairs = with_targets(tmp_path)
    values = noise(1, 40, 48)[:, :, : 1 + (kind == "flow")].astype(np.float32)
    save_dense(tmp_path / f"targets/0.{extension}", values)
    listed = write(tmp_path / "a.csv", f"a,b\nimages/0.png,targets/0.{extension}\n")
    table = {"name": "table", "root": str(listed), "image": "a", "target": "b"}
    pipeline = Pipeline(eval=[A.HorizontalFlip(p=1)])
    for source in (pairs, table):
        target = by_key(whole(source | {"target_kind": kind}, pipeline=pipeline))["images/0.png"]["target"]
        np.testing.assert_array_equal(target.permute(1, 2, 0), values[:, ::-1] * ([-1, 1] if kind == "flow" else 1))


def test_depth_keeps_its_holes_and_a_picture_of_it_is_refused(tmp_path):
    source = with_targets(tmp_path) | {"target_kind": "depth"}
    save_image(tmp_path / "targets/0.png", square(3000, np.uint16))
    dm = whole(source, pipeline=Pipeline(fixed=[A.Resize(27, 31)]))
    assert by_key(dm)["images/0.png"]["target"].unique().tolist() == [0, 3000]
    save_image(tmp_path / "targets/0.png", noise(1, 40, 48))
    with pytest.raises(errors.UnreadableError, match="a picture of depth"):
        by_key(whole(source))
