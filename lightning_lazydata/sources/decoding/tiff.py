"""Decodes with tifffile the TIFF files that Pillow gets wrong: planar, signed, deep, or of many bands."""

import contextlib
import importlib.util
from typing import IO, Any

import numpy as np
import tifffile

from lightning_lazydata import config
from lightning_lazydata.fields.sample import Array

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_ALPHAS, _STRAIGHT_ALPHA = ((1,), (2,)), 2
#: GDAL's tag for the value of pixels that have no data.
NODATA_TAG = 42113
# Compressions: none, LZW, two of deflate and PackBits; then fax, JPEG, LZMA and Zstandard.
_OPENCV_READS = (1, 5, 8, 32946, 32773)
_PILLOW_READS = (*_OPENCV_READS, 2, 3, 4, 32771, 6, 7, 34925, 50000)
# Channels, samples and wavelengths.
_BAND_AXES = ("C", "S", "E")
_UNCOMPRESSED, _ORIENTATION, _MOST_PAGE_BANDS = 1, 274, 32


class Tiff:
    """The main image of a TIFF file. Making it reads only the header.

    `pages_are_bands` says to read a stack of pages with one band each as a single image.
    """

    def __init__(self, content: IO[bytes], pages_are_bands: bool = False) -> None:
        file = tifffile.TiffFile(content)
        if file.pages.is_multipage and file.is_shaped and file.series[0].shape in (s.shape for s in file.series[1:]):
            # Pages that tifffile wrote one by one are each a series. Without its notes, they are a stack.
            file = tifffile.TiffFile(content, offset=0, is_shaped=False)
        page: Any = file.pages.first
        stack: Any = file.series[0] if file.pages.is_multipage else page
        #: Whether the first page is only a thumbnail, so that another is read.
        self._skips_first = bool(main := _main_series(file))
        if main:
            page, stack = main.keyframe, main
        self.page, self._stack = page, stack
        shape: tuple[int, ...] = stack.shape
        stacked = len(shape) == 3 and page.samplesperpixel == 1
        # OME, ImageJ and tifffile may name the axes. Q and I stand for one that has no name.
        axes: str = stack.axes if stacked else ""
        # Given height x width x bands, tifffile writes each row of pixels as a page.
        looks_like_rows = (
            file.is_shaped
            and axes[:1] in ("Q", "I")
            and (shape[0] == shape[1] != shape[2] or shape[2] < min(*shape[:2], _MOST_PAGE_BANDS))
        )
        self._rows_are_pages = axes.startswith("YX") or looks_like_rows
        #: Whether the image is made of all the pages, and not only of one.
        self._whole = self._rows_are_pages or axes.startswith(_BAND_AXES) or (stacked and pages_are_bands)
        self.height: int = shape[0] if self._rows_are_pages else page.imagelength
        self.width: int = shape[1] if self._rows_are_pages else page.imagewidth
        self.bands = shape[2 if self._rows_are_pages else 0] if self._whole else page.samplesperpixel
        #: Whether extra pages of the same image are skipped.
        self.drops_pages = not self._whole and len(shape) > len(page.shape)
        is_grey_with_alpha = self.bands == 2 and tuple(page.extrasamples) in _ALPHAS
        #: Whether the file says which bands make the picture: RGB, or grey and alpha.
        self.is_picture = not self._whole and (page.photometric == _RGB or is_grey_with_alpha)
        #: The value that marks pixels with no data, in a GeoTIFF.
        self.nodata: float | None = None
        with contextlib.suppress(ValueError):
            self.nodata = float(str(page.tags.valueof(NODATA_TAG)).replace(",", "."))
        orientation = page.tags.valueof(_ORIENTATION, 1)
        self.orientation = int(orientation) if orientation in range(1, 9) else 1

    def pages(self) -> list[Any]:
        """The image's page, or the page of each band. Empty if its pages are neither."""
        if not self._whole:
            return [self.page]
        return [] if self._rows_are_pages or len(self._stack) != self.bands else list(self._stack)

    def suits_pillow(self, unchanged: bool) -> bool:
        """Whether Pillow, with OpenCV for 16-bit colour, gives the right picture, or if `unchanged` the right values.

        Other files get another signature, so this also decides which records of the first release are reused.
        """
        page, bits = self.page, self.page.bitspersample
        compressed, extra = page.compression != _UNCOMPRESSED, tuple(page.extrasamples)
        if self._whole or self._skips_first:
            return False
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            return True
        opencv = unchanged and bits == 16 and self.bands > 1
        if page.compression not in (_OPENCV_READS if opencv else _PILLOW_READS):
            return False
        if page.parent.is_bigtiff and page.parent.byteorder == ">":
            return False
        little = page.parent.byteorder == "<"
        if page.sampleformat != _UNSIGNED:
            known = (page.sampleformat, bits) in ((_SIGNED, 16), (_SIGNED, 32), (_FLOAT, 32))
            known &= page.sampleformat == _FLOAT or page.photometric == _BLACK_IS_ZERO
            return self.bands == 1 and known and (little or not compressed)
        if self.bands == 1:
            plain = bits in (1, 2, 4, 8) or (bits == 16 and page.photometric == _BLACK_IS_ZERO)
            return plain or (bits in (12, 16) and unchanged and little)
        if page.photometric == _RGB:
            known = (bits == 8 and self.bands <= 6) or (bits == 16 and self.bands <= 4)
        else:
            known = bits == 8 and self.bands == 2 and page.photometric == _BLACK_IS_ZERO and extra == (_STRAIGHT_ALPHA,)
        plain = extra in ((), (_STRAIGHT_ALPHA,)) and self.bands <= 4
        if not known or (unchanged and not plain):
            return False
        if page.planarconfig == tifffile.PLANARCONFIG.CONTIG:
            return True
        return (bits == 8 and plain and self.bands > 2) or (compressed and not unchanged and self.bands <= 4)

    def pixels(self, unchanged: bool) -> Array:
        """The stored pixels, as height x width x bands. Unless `unchanged`, they are scaled so that 0 is black."""
        page = self.page
        try:
            pixels: Array = (self._stack if self._whole else page).asarray(maxworkers=1)
        except Exception as error:
            if "imagecodecs" in str(error) and not importlib.util.find_spec("imagecodecs"):
                config.extra("imagecodecs", "tiff")
            raise
        if not self._rows_are_pages:
            planes = (self.bands, -1, self.height, self.width, 1) if self._whole else page.shaped
            pixels = pixels.reshape(planes)[:, 0].transpose(1, 2, 0, 3).reshape(self.height, self.width, -1)
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        if pixels.dtype == bool:
            pixels = pixels * np.uint8(255)
        elif pixels.dtype.kind == "u" and not unchanged and isinstance(page.bitspersample, int):
            pixels = pixels << (8 * pixels.itemsize - page.bitspersample)
        if pixels.dtype.kind == "u" and not unchanged and page.photometric == _WHITE_IS_ZERO:
            pixels = ~pixels
        if pixels.dtype.kind == "i" and self.bands == 1 and pixels.itemsize < 4:
            # As from Pillow, which reads other such files of the same data.
            return pixels.astype(np.int32)
        # float32 holds these exactly enough, and every transform takes it.
        widened = pixels.dtype.kind == "f" or (pixels.dtype.kind == "i" and pixels.itemsize < 4)
        return pixels.astype(np.float32, copy=False) if widened else pixels


def _main_series(file: tifffile.TiffFile) -> Any:
    """The largest image, if the first page is a thumbnail: it is marked as reduced, or has half the size at most."""
    first = file.pages.first
    if not (file.pages.is_multipage or (first.is_reduced and first.subifds)):
        return None
    images = (level for series in file.series for level in series.levels)
    largest = max(images, key=lambda image: image.keyframe.imagelength * image.keyframe.imagewidth)
    least = first.imagewidth + 1 if first.is_reduced else 2 * first.imagewidth
    return largest if largest.keyframe.imagewidth >= least else None
