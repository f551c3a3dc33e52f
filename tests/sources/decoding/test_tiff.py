"""TIFF of every layout gives the values that were written, and only what was once misread is cached again."""

import io
import itertools
import os
import shutil
import sys

import numpy as np
import PIL
import pytest
import tifffile
from PIL import Image
from support.annotated import by_key, stored, whole, write
from support.common import noise, ready, save_image
from support.containers import save_tar

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import ConfigError, MissingExtraError, UnreadableError
from lightning_lazydata.sources import ImageFile, base, file_stamp
from lightning_lazydata.sources.containers import webdataset
from lightning_lazydata.sources.decoding import formats, images
from lightning_lazydata.sources.folders import listing

PILLOW_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))

FORMS = [("minisblack", 1, None), *(("minisblack", 2, [extra]) for extra in (0, 2)), ("minisblack", 3, None)]
FORMS += [("minisblack", 13, None), ("rgb", 3, None), *(("rgb", 4, [extra]) for extra in (0, 1, 2)), ("rgb", 5, [0, 0])]


def values(dtype, bands):
    random = np.random.default_rng(0)
    if dtype[0] == "f":
        return random.normal(size=(20, 35, bands)).astype(np.float16).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (20, 35, bands), dtype)


def tiff(pixels, planarconfig="contig", **options):
    pixels = pixels.transpose(2, 0, 1) if planarconfig == "separate" else pixels
    options |= {"planarconfig": planarconfig} if planarconfig and pixels.squeeze().ndim > 2 else {}
    try:
        tifffile.imwrite(file := io.BytesIO(), pixels.squeeze(), **{"photometric": "minisblack", **options})
    except NotImplementedError as error:
        pytest.skip(f"this imagecodecs cannot write the file: {error}")
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u2", "u1", "i1", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_layout_gives_the_values_that_were_written(dtype):
    layouts = itertools.product("<>", ("contig", "separate"), (None, (16, 16)), (None, "zlib", "lzw", "zstd"))
    for (photometric, bands, extra), (order, planar, tile, compression) in itertools.product(FORMS, layouts):
        if extra == [0] and dtype in ("u1", "u2") and PILLOW_VERSION < (13, 0):
            # Earlier releases of Pillow cannot read every layout with one extra band of no stated meaning.
            continue
        pixels = values(dtype, bands)
        options = {"byteorder": order, "tile": tile, "compression": compression, "extrasamples": extra}
        data, case = tiff(pixels, planar, photometric=photometric, **options), (photometric, bands, planar, options)
        assert np.array_equal(ImageFile(data, "unchanged").decode(), pixels), case
        if dtype in ("u1", "u2") and bands < 13 and extra != [1] and (bands, extra) != (2, [0]):
            picture = pixels[:, :, [0, 1, 2] if bands > 2 else [0, 0, 0]] >> 8 * (dtype == "u2")
            assert np.array_equal(ImageFile(data).decode(), picture), case


@pytest.mark.parametrize(
    "options",
    [
        {"bigtiff": True},
        {"compression": "zlib", "predictor": True},
        *({"compression": name} for name in ("packbits", "lzma", "png", "jpeg2000", "lerc")),
    ],
)
def test_rarer_encodings_give_the_values_that_were_written(options):
    for dtype, bands, order in itertools.product(("u1", "u2"), (1, 3), "<>"):
        if order == "<" or options.get("compression") not in ("png", "jpeg2000", "lerc"):
            pixels = values(dtype, bands)
            data = tiff(pixels, photometric="rgb" if bands == 3 else "minisblack", byteorder=order, **options)
            assert np.array_equal(ImageFile(data, "unchanged").decode(), pixels), (dtype, bands, order)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_planar_file_is_turned_upright(orientation):
    pixels = noise(0, 6, 8)
    data = tiff(stored(pixels, orientation), "separate", extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(ImageFile(data).decode(), pixels)


def test_twelve_bits_and_white_as_zero_are_scaled_to_a_picture():
    ramp = np.array([[0, 2048, 4095]] * 2, np.uint16)[:, :, None]
    assert ImageFile(tiff(ramp, bitspersample=12), "gray").decode()[0, :, 0].tolist() == [0, 128, 255]
    assert np.array_equal(ImageFile(tiff(ramp, bitspersample=12), "unchanged").decode(), ramp)
    assert ImageFile(tiff(ramp * 16, photometric="miniswhite"), "gray").decode()[0, :, 0].tolist() == [255, 127, 0]
    signed = values("i2", 1)
    assert np.array_equal(ImageFile(tiff(signed, photometric="miniswhite"), "unchanged").decode(), signed)


def test_bands_are_chosen_in_their_order(tmp_path):
    pixels = values("u2", 13)
    write(tmp_path / "d/a/0.tif", tiff(pixels))
    # As `tifffile.imwrite` stores arrays unless it is told otherwise: a page for each band, or for each row.
    tifffile.imwrite(tmp_path / "d/a/1.tif", pixels.transpose(2, 0, 1))
    tifffile.imwrite(tmp_path / "d/a/2.tif", pixels)
    source = {"root": tmp_path / "d", "bands": [3, 2, 1]}
    for color, expected in (("unchanged", pixels), ("rgb", pixels >> 8)):
        for sample in by_key(whole({**source, "color": color}, storage="memmap")).values():
            assert np.array_equal(sample["image"].permute(1, 2, 0), expected[:, :, [3, 2, 1]])
    with pytest.raises(UnreadableError, match=r"13 bands; set data\.source\.color=unchanged.*bands="):
        whole(tmp_path / "d", storage="memmap")
    with pytest.raises(UnreadableError, match=r"bands are 0 to 12, but data\.source\.bands has 13"):
        whole({**source, "bands": [13]}, storage="memmap")
    with pytest.raises(ConfigError, match="color=unchanged"):
        whole({**source, "bands": [0, 1]})
    with pytest.raises(UnreadableError, match=r"a/1\.tif: it has several pages.*bands="):
        whole({"root": tmp_path / "d", "color": "unchanged"}).dataset("train")[1]


def test_pages_that_were_written_one_by_one_are_a_stack(tmp_path):
    with tifffile.TiffWriter(write(tmp_path / "d/a/0.tif", b"")) as file:
        for page in (pixels := values("u1", 3)).transpose(2, 0, 1):
            file.write(page)
    with pytest.raises(UnreadableError, match="several pages"):
        whole(tmp_path / "d").dataset("train")[0]
    image = whole({"root": tmp_path / "d", "bands": [0, 1, 2]}).dataset("train")[0]["image"]
    assert np.array_equal(image.permute(1, 2, 0), pixels)


def test_many_bands_go_with_masks_and_boxes(tmp_path):
    ids = (values("u1", 1) % 3).astype(np.int16)
    write(tmp_path / "images/a.tif", tiff(values("u2", 6)))
    write(tmp_path / "masks/a.tif", tiff(ids, byteorder=">", compression="zlib"))
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 1 1")
    source = {"root": tmp_path, "color": "unchanged"}
    assert np.array_equal(whole({"name": "segmentation", **source}).dataset("train")[0]["mask"], ids[:, :, 0])
    assert whole({"name": "yolo", **source}).dataset("train")[0]["boxes"].tolist() == [[0, 0, 35, 20]]


def test_a_compression_that_needs_the_extra_says_so(monkeypatch):
    data = tiff(values("u2", 6), compression="lzw")

    def refuse(*arguments, **options):
        raise ValueError("<COMPRESSION.LZW: 5> requires the 'imagecodecs' package")

    monkeypatch.setattr(tifffile.TiffPage, "asarray", refuse)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(MissingExtraError, match="pip install imagecodecs"):
        ImageFile(data, "unchanged").decode()


@pytest.mark.parametrize("kind", ["image_folder", "webdataset"])
def test_only_records_that_were_misread_are_made_again(tmp_path, monkeypatch, caplog, kind):
    monkeypatch.setattr(base, "SETTLED_NS", 0)
    pixels = values("u2", 3)
    files = {f"{number}.tif": tiff(pixels + number, photometric="rgb") for number in range(9)}
    files["planar.tif"] = tiff(pixels, "separate", photometric="rgb")
    for name, data in files.items():
        write(tmp_path / "d" / name, data)
    save_tar(tmp_path / "d" / "a.tar", files)
    source, options = {"name": kind, "root": tmp_path / "d", "classes": []}, {"pipeline": Pipeline(normalize=None)}
    with monkeypatch.context() as first_release:
        first_release.setattr(formats, "tiff_header", lambda *arguments: None)
        first_release.setattr(images, "tiff_header", lambda *arguments: None)
        for module in (base, webdataset):
            first_release.setattr(module, "REDECODED", 0)
        misread = whole(source, storage="memmap").dataset("train")[9]["image"][0]
        # Later versions of Pillow read this file right.
        assert not np.array_equal(misread, pixels[..., 0] >> 8) or PILLOW_VERSION >= (13, 1)
    dm = ready(source, split={"val": 0, "test": 0}, **options)
    assert "reusing 9 samples; 1 changed" in caplog.text
    assert np.array_equal(dm.dataset("train")[9][0], pixels[..., 0] >> 8)


@pytest.mark.parametrize("root", ["d", "d.zip"])
def test_a_stacks_first_page_in_an_older_cache_is_not_served(tmp_path, monkeypatch, settled, root):
    for number in range(30):
        pages = noise(number).transpose(2, 0, 1)
        tifffile.imwrite(write(tmp_path / f"d/{number}.tif", b""), pages[: 1 if number else 3], photometric=1)
    shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(images, "tiff_header", lambda *arguments: None)
        earlier_release.setattr(formats, "tiff_header", lambda *arguments: None)
        for module in (base, listing):
            earlier_release.setattr(module, "REDECODED", 0)
        assert len(whole(tmp_path / root, storage="memmap").keys()) == 30
    with pytest.raises(UnreadableError, match=r"(?s)1 sample.*0\.tif: it has several pages"):
        whole(tmp_path / root, storage="memmap")


def test_the_stamps_of_other_files_stay_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "SETTLED_NS", 0)
    status = os.stat(path := save_image(tmp_path / "a.png", noise(0)))
    assert file_stamp(path) == hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)) % 2**63
    Image.open(path).save(file := io.BytesIO(), "TIFF")
    assert ImageFile(file.getvalue()).signature() == "ImageFile {'color': 'rgb'}"


def test_real_files(real_data):
    expected = {"planar-rgb16": [10000, 30000, 60000], "rgb-infrared": [10, 20, 30, 40]}
    for name, pixel in (expected | {"four-bands": [1000, 2000, 3000, 4000]}).items():
        data = (real_data / "as-written" / "tiff" / f"{name}.tif").read_bytes()
        assert ImageFile(data, "unchanged").decode()[-1, -1].tolist() == pixel
