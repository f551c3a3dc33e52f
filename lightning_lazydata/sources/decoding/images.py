"""An image file's bytes as a field of a sample: picks its decoder, and gives it the bands and colour asked for."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan, with_channels
from lightning_lazydata.files.npy import NPY
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.decoding.dense_files import float_pixels, is_float_file
from lightning_lazydata.sources.decoding.formats import (
    decoder_mark,
    decoding,
    exif_orientation,
    jpeg_pixels,
    npy_array,
    opened,
    pillow_pixels,
    tiff_header,
    tiff_pixels,
    unscaled,
)
from lightning_lazydata.sources.decoding.large_tiff import LargeTiff
from lightning_lazydata.sources.decoding.volumes import VolumeData

COLORS = ("rgb", "gray", "unchanged")
_PAGES_AS_BANDS = "to read them as its bands, list them, as in data.source.bands=[0, 1, 2], or [0] for only the first"


@dataclass(frozen=True)
class ImageFile(Encoded):
    """The bytes of an image file, in any format, to be decoded as `color` says: rgb, gray or unchanged."""

    color: str = "rgb"

    def decode(self, resize: ResizePlan | None = None) -> Array:
        return SourceImage(self.data, self.color).decode(resize)

    def signature(self) -> str:
        # A user's subclass counts by its own name, and by the attributes that it adds.
        name = "ImageFile" if type(self) is ImageFile else type(self).__name__
        added = {key: value for key, value in vars(self).items() if key not in ImageFile.__dataclass_fields__}
        return f"{name} { {'color': self.color, **added} }{SourceImage(self.data, self.color).marks()}"


@dataclass(frozen=True)
class SourceImage(ImageFile):
    """An `ImageFile` from a built-in source: with the `bands` to take, and for an array, where its `channels` are."""

    bands: tuple[int, ...] | None = None
    channels: str = "auto"
    #: The kind of its field. Only an image loses the value that marks no data, which a loss must see in a target.
    role: str = "image"

    def signature(self) -> str:
        return f"ImageFile { {'color': self.color} }{self.marks()}"

    def marks(self) -> str:
        """The end of a signature: what besides `color` decides the pixels."""
        text = decoder_mark(self.data, self.color == "unchanged", bool(self.bands))
        text += f" bands {list(self.bands)}" if self.bands else ""
        # Only where the source's decision differs from the file's own shape, so that other records stay valid.
        if self.channels != "auto" and self.data.startswith(NPY):
            text += f" {self.channels}" * (npy_array(self.data).strides != npy_array(self.data, self.channels).strides)
        return text + " nodata" * (self._fills_nodata() is not None)

    def _fills_nodata(self) -> float | None:
        """A GeoTIFF's value for no data, if it becomes 0. Such as -9999 or NaN would swamp every other pixel."""
        tiff = self.role == "image" and tiff_header(self.data)
        return tiff.nodata if tiff and tiff.nodata and tiff.page.dtype != np.uint8 else None

    def blank(self) -> float | None:
        """The value that pixels with no data have once decoded, or None if the file marks none."""
        data = self.data.window(slice(0, 1), slice(0, 1)) if isinstance(self.data, LargeTiff) else self.data
        if not (tiff := tiff_header(data)) or tiff.nodata is None:
            return None
        return tiff.nodata if tiff.page.dtype == np.uint8 else 0

    def decode(self, resize: ResizePlan | None = None) -> Array:
        if isinstance(self.data, LargeTiff):
            refuse_pages(self.data.drops_pages and not self.bands, _PAGES_AS_BANDS)
            return self.data.scene(self)
        if isinstance(self.data, VolumeData):
            return take_bands(self.data.image(), self.bands) if self.bands else self.data.image()
        pixels, is_picture = self._stored(resize)
        with decoding(pixels.shape[1], pixels.shape[0]):
            if self.bands:
                pixels = take_bands(pixels, self.bands)
            elif self.color != "unchanged" and not is_picture and pixels.shape[2] not in (1, 3):
                raise UnreadableError(
                    f"it has {pixels.shape[2]} bands; set data.source.color=unchanged to keep them all, or choose "
                    f"some, as in data.source.bands={[2, 1, 0] if pixels.shape[2] > 2 else [0]}"
                )
            return in_color(pixels, self.color)

    def _stored(self, resize: ResizePlan | None) -> tuple[Array, bool]:
        """The upright pixels, and whether the format says which bands are the picture."""
        if self.data.startswith(NPY):
            return array_fields.as_image(npy_array(self.data, self.channels), "last"), False
        if is_float_file(self.data):
            return float_pixels(self.data), False
        unchanged = self.color == "unchanged" or bool(self.bands)
        if tiff := tiff_header(self.data, bool(self.bands)):
            refuse_pages(tiff.drops_pages and not self.bands, _PAGES_AS_BANDS)
        if tiff and (nodata := self._fills_nodata()) is not None:
            pixels = tiff_pixels(tiff, True)
            return np.where((pixels == nodata) | np.isnan(pixels), pixels.dtype.type(0), pixels), tiff.is_picture
        if tiff and not tiff.suits_pillow(unchanged):
            return tiff_pixels(tiff, self.color == "unchanged"), tiff.is_picture
        data = unscaled(self.data) if self.color == "unchanged" else self.data
        with opened(data) as image:
            if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
                pixels = with_channels(jpeg_pixels(data, image, resize))
            else:
                pixels = with_channels(pillow_pixels(data, image, keep_depth=self.color == "unchanged"))
        return pixels, True


class ImageHeader(NamedTuple):
    """An image's width and height once it is upright, and the EXIF orientation that makes it so."""

    width: int
    height: int
    orientation: int

    @classmethod
    def of(cls, data: bytes, channels: str = "auto") -> "ImageHeader":
        """The header of a file's bytes. `channels` says where an npy array has them."""
        if isinstance(data, LargeTiff) or data.startswith(NPY):
            height, width, _ = (data if isinstance(data, LargeTiff) else npy_array(data, channels)).shape
            return cls(width, height, 1)
        if (tiff := tiff_header(data)) and not tiff.suits_pillow(unchanged=True):
            width, height = (tiff.height, tiff.width) if tiff.orientation > 4 else (tiff.width, tiff.height)
            return cls(width, height, tiff.orientation)
        with opened(data) as image:
            # To look for EXIF in a PNG, Pillow decodes all of it.
            plain = image.format == "PNG" and not any(mark in data for mark in (b"eXIf", b"exif", b"xmp"))
            orientation = 1 if plain else exif_orientation(image)
            # Only for TIFF does Pillow give the size as shown.
            width, height = image.size[::-1] if orientation > 4 and image.format != "TIFF" else image.size
        return cls(width, height, orientation)

    def annotation_orientation(self, width: int, height: int, what: str) -> int:
        """The EXIF orientation to apply to annotations that were drawn on an image of this size.

        Tools that ignore EXIF annotate the stored pixels. That shows only if the photo is stored on its side, when the
        width and height are swapped. `what` names the annotations in an error.
        """
        if (width, height) == (self.width, self.height):
            return 1
        if self.orientation > 4 and (height, width) == (self.width, self.height):
            return self.orientation
        raise UnreadableError(f"its image is {self.width}x{self.height}, but {what} {width}x{height}")


def refuse_pages(drops_pages: bool, fix: str) -> None:
    if drops_pages:
        raise UnreadableError(f"it has several pages; {fix}")


def take_bands(pixels: Array, bands: tuple[int, ...]) -> Array:
    if max(bands) >= pixels.shape[-1]:
        raise UnreadableError(f"its bands are 0 to {pixels.shape[-1] - 1}, but data.source.bands has {max(bands)}")
    return pixels.take(bands, axis=-1)


def in_color(pixels: Array, color: str) -> Array:
    """Pixels of height x width x channels in one of the `COLORS`."""
    if color == "unchanged":
        return np.ascontiguousarray(pixels)
    # Alpha is dropped, as torchvision's ImageFolder drops it.
    pixels = _eight_bits(pixels[:, :, : 3 if pixels.shape[2] >= 3 else 1])
    if pixels.shape[2] == (3 if color == "rgb" else 1):
        return np.ascontiguousarray(pixels)
    return with_channels(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if color == "rgb" else cv2.COLOR_RGB2GRAY))


def _eight_bits(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        return (pixels >> 8).astype(np.uint8)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        return np.asarray(np.rint(pixels * 255), np.uint8)
    raise UnreadableError(f"its {pixels.dtype} values have no known white point; set data.source.color=unchanged")
