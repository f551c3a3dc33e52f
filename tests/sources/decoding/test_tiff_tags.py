"""What a TIFF's own tags say of its pixels."""

import numpy as np
import pytest
import tifffile
from support.annotated import by_key, whole
from support.common import noise

from lightning_lazydata import Pipeline, errors
from lightning_lazydata.sources import ImageFile


def decoded(path, color="unchanged"):
    return ImageFile(path.read_bytes(), color).decode()


@pytest.mark.parametrize(
    ("nodata", "dtype", "white"),
    [(-9999, "f4", 1), (np.nan, "f4", 1), (-32768, "i2", 1), (0, "u2", 65535), (255, "u1", 255)],
)
def test_nodata_is_left_out_of_the_statistics(tmp_path, nodata, dtype, white):
    pixels = np.full((8, 8, 3), nodata, dtype)
    pixels[:2], pixels[2:4] = 10, 30
    tags = [(42113, "s", 0, str(nodata))]
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", planarconfig="contig", extratags=tags)
    dm = whole({"root": str(tmp_path), "color": "unchanged"}, pipeline=Pipeline(normalize="dataset"))
    image = by_key(dm)["a.tif"]["image"]
    np.testing.assert_allclose(image[:, :4, 0], [[-1, -1, 1, 1]] * 3, atol=1e-4)
    assert float(image[0, 7, 0]) == pytest.approx(23.5 if white == 255 else -2, abs=1e-3)


def test_a_second_band_is_dropped_only_if_it_is_alpha(tmp_path):
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(path := tmp_path / "a.tif", pixels := noise(0)[:, :, :2], extrasamples=["unassalpha"], **options)
    assert np.array_equal(decoded(path, "gray"), pixels[:, :, :1])
    tifffile.imwrite(path, pixels, extrasamples=["unspecified"], **options)
    with pytest.raises(errors.UnreadableError, match="it has 2 bands"):
        decoded(path, "rgb")
    assert np.array_equal(decoded(path), pixels)


@pytest.mark.parametrize("first", [{"subfiletype": 1}, {}, {"subfiletype": 1, "subifds": 1}])
def test_a_thumbnail_on_the_first_page_is_skipped(tmp_path, first):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(noise(0)[::4, ::4], metadata=None, **first)
        file.write(noise(0), metadata=None)
    assert np.array_equal(decoded(path, "rgb"), noise(0))


@pytest.mark.parametrize(
    ("axes", "options"), [("CYX", {}), ("CYX", {"ome": True}), ("CYX", {"imagej": True}), ("YXC", {})]
)
@pytest.mark.parametrize("shape", [(9, 7, 5), (6, 6, 6), (3, 3, 40)])
def test_named_axes_say_where_the_bands_are(tmp_path, axes, options, shape):
    pixels = np.random.default_rng(0).integers(0, 9999, shape, np.uint16)
    stored = pixels.transpose(2, 0, 1) if axes == "CYX" else pixels
    tifffile.imwrite(path := tmp_path / "a.tif", stored, photometric="minisblack", metadata={"axes": axes}, **options)
    assert np.array_equal(decoded(path), pixels)


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_slices_and_frames_are_not_taken_for_rows(tmp_path, axes):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((8, 8, 5), np.uint8), metadata={"axes": axes})
    with pytest.raises(errors.UnreadableError, match="several pages"):
        decoded(path)


@pytest.mark.parametrize("compression", ["jpeg", 33005])
def test_an_aperio_slide_is_read_at_its_full_size(tmp_path, compression):
    pytest.importorskip("imagecodecs")
    pixels = np.full((64, 96, 3), (200, 100, 50), np.uint8)
    options = {"metadata": None, "description": "Aperio Image Library v12\n96x64 (32x32) JPEG/RGB Q=70|AppMag = 20"}
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        file.write(pixels, tile=(32, 32), compression=compression, **options)
        file.write(pixels[::4, ::4], **options)
    image = by_key(whole(str(tmp_path)))["a.svs"]["image"]
    np.testing.assert_allclose(image.permute(1, 2, 0), pixels, atol=3)
